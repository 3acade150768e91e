"""How much the server takes at once."""

import threading

from starlette.types import ASGIApp, Receive, Scope, Send

from ragcache_app.server.errors import refusal
from ragcache_app.server.metrics import Metrics
from ragcache_ingest import MAX_FILE_BYTES

MAX_PROMPT_BODY = 8 * 2**20
MAX_DOCUMENTS_BODY = 64 * 2**20
MAX_UPLOAD_BODY = MAX_FILE_BYTES + 2**20
DEFAULT_QUEUE = 64


class Admission:
    """Lets `size` requests run or wait, and refuses more before reading them. GET requests are always let in."""

    def __init__(self, app: ASGIApp, size: int, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._places = threading.Semaphore(size)  # shared by the event loops of all addresses
        metrics.queue_size.set(size)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        if not self._places.acquire(blocking=False):
            self._metrics.refused.inc()
            busy = refusal(429, "The server's queue is full: try again shortly.", {"Retry-After": "1"})
            return await busy(scope, receive, send)
        try:
            with self._metrics.queued.track_inprogress():
                return await self._app(scope, receive, send)
        finally:
            self._places.release()
