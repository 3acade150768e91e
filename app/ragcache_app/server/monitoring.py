"""How the server and its knowledge base are doing."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ragcache.knowledge.folder import Manifest
from ragcache.knowledge.names import MANIFEST_FILE
from ragcache.knowledge.records import Status
from ragcache.remote.discovery import DECISIVE_SETTINGS
from ragcache.settings import DEFAULT_EMBEDDER
from ragcache_app.server.state import Meter, Rag

router = APIRouter(tags=["Monitoring"])


@router.get("/health")
async def health() -> dict[str, str]:
    """The one route that needs no key."""
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def prometheus_metrics(metrics: Meter) -> Response:
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/status")
def status(rag: Rag) -> Status:
    """What the knowledge base holds, and how much of it has KV."""
    return rag.status()


@router.get("/v1/figures")
def figures(rag: Rag, metrics: Meter) -> dict[str, dict[str, int]]:
    """Lookups, bytes and evictions by tier, and prompt tokens by origin, since the server started."""
    return rag.engine.backend.figures() | {"prompt_tokens": metrics.tokens_by_origin()}


@router.get("/v1/settings")
def settings(rag: Rag) -> dict[str, Any]:
    """The settings that decide what is stored and answered. They hold no keys."""
    found, file = rag.status(), rag.folder / MANIFEST_FILE
    remembered = Manifest.model_validate_json(file.read_bytes()) if file.exists() else Manifest()
    return rag.settings.model_dump(include=set(DECISIVE_SETTINGS)) | {
        "model": rag.model,
        "context_window": rag.context_window,
        "embedder": rag.settings.embedder or found.embedder or DEFAULT_EMBEDDER,
        "qdrant": rag.settings.qdrant or remembered.qdrant,
        "collection": found.collection,
    }
