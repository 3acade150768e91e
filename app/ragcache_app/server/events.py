"""Replies that take a while: as server-sent events or whole, and stopped when the client hangs up."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import CancelledError
from dataclasses import asdict
from typing import Any

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ragcache.knowledge.records import Progress
from ragcache.records import Answer
from ragcache.stream import Stream
from ragcache_app.server.errors import describe
from ragcache_app.server.metrics import Metrics

Events = AsyncIterator[Any]
"""JSON values and dataclasses. A string is sent as it is."""

STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
"""For the OpenAPI description of a route that takes `stream`."""


def _dump(value: Any) -> str:
    return json.dumps(value, default=asdict)


async def _send_events(events: Events, send: Send) -> None:
    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {event if isinstance(event, str) else _dump(event)}\n\n"
        except Exception as error:  # the status has been sent
            yield f"data: {_dump(describe(error)[1])}\n\n"

    unbuffered = {"X-Accel-Buffering": "no"}
    await StreamingResponse(lines(), headers=unbuffered, media_type="text/event-stream").stream_response(send)


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    """The request's body has been read, so all that is left to receive is the disconnect."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        listening.cancel()


class AnswerResponse(Response):
    """Sends `events` if there are any, or else `whole` of the finished answer."""

    def __init__(self, stream: Stream, metrics: Metrics, events: Events | None, whole: Callable[[Answer], Any]) -> None:
        super().__init__()
        self._stream, self._metrics, self._events, self._whole = stream, metrics, events, whole

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_whole() -> None:
            body = _dump(self._whole(await self._stream.aanswer()))
            await Response(body, media_type="application/json")(scope, receive, send)

        try:
            await _until_disconnect(_send_events(self._events, send) if self._events else send_whole(), receive)
        finally:
            self._stream.cancel()
            await run_in_threadpool(self._count)

    def _count(self) -> None:
        """Waits until the model has let go, so that the request keeps its place in the queue until then."""
        try:
            answer = self._stream.answer
        except Exception as error:
            self._metrics.answers.labels("cancelled" if isinstance(error, CancelledError) else "failed").inc()
        else:
            self._metrics.observe(answer)
            self._metrics.answers.labels(answer.finish_reason).inc()


class ProgressResponse(Response):
    """Runs a write in a thread: `{"done", "total"}` as its KV is computed, then `{"result"}`."""

    def __init__(self, write: Callable[[Progress], Any]) -> None:
        super().__init__()
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        steps: asyncio.Queue[dict[str, int] | None] = asyncio.Queue()

        def progress(done: int, total: int) -> None:
            if abandoned.is_set():  # the documents are stored by now, and their KV can wait
                raise CancelledError
            loop.call_soon_threadsafe(steps.put_nowait, {"done": done, "total": total})

        async def events() -> Events:
            while step := await steps.get():
                yield step
            yield {"result": writing.result()}

        writing = asyncio.ensure_future(run_in_threadpool(self._write, progress))
        writing.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            await _until_disconnect(_send_events(events(), send), receive)
        finally:
            abandoned.set()
            await asyncio.gather(writing, return_exceptions=True)
