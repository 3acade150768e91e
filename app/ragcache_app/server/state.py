"""What the routes work on, as dependencies."""

from typing import Annotated, Any

from fastapi import Depends, Request

from ragcache.api import RagCache
from ragcache_app.server.metrics import Metrics


async def _rag(request: Request) -> Any:
    return request.app.state.rag


async def _metrics(request: Request) -> Any:
    return request.app.state.metrics


Rag = Annotated[RagCache, Depends(_rag)]
Meter = Annotated[Metrics, Depends(_metrics)]
