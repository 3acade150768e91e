"""The ASGI application. It trusts every request: `Guard` goes in front of it on a network address."""

from pathlib import Path

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from ragcache import __version__
from ragcache.api import RagCache
from ragcache_app.server import answers, documents, errors, monitoring, openai_api
from ragcache_app.server.limits import MAX_PROMPT_BODY, Admission
from ragcache_app.server.metrics import Metrics


def create_app(rag: RagCache, queue: int) -> FastAPI:
    app = FastAPIOffline(
        title="ragcache",
        version=__version__,
        description="RAG that answers sooner. If the server has an API key, send it as `Authorization: Bearer KEY`.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        max_body_size=MAX_PROMPT_BODY,
        responses={"4XX": {"model": errors.Failure, "description": "Refused, with the reason."}},
        exception_handlers=dict.fromkeys(errors.HANDLED, errors.handle),
    )
    app.state.rag, app.state.metrics = rag, Metrics(rag.engine.backend)
    app.add_middleware(Admission, queue, app.state.metrics)
    for part in (openai_api, answers, documents, monitoring):
        app.include_router(part.router)
    app.frontend("/", directory=Path(__file__).parent / "page", fallback=None)
    return app
