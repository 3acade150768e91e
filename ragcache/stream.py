"""A reply that is still being written."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Self

from ragcache.records import Answer, Hit

Emit = Callable[[str], None]
Producer = Callable[[Emit, threading.Event], Answer]
"""Emits text until it is done or the event is set, and returns the answer."""


class Stream:
    """Yields text as it is made, to `for` or `async for`; `answer` then has the whole, with its usage.

    Leaving the loop or the `with` block early stops the generation, and so does `cancel`, from any thread.
    A backend's error is raised to the reader.
    """

    def __init__(self, produce: Producer, executor: Executor, sources: Sequence[Hit] = ()) -> None:
        self.sources = list(sources)
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._pieces: list[str | None] = []  # None marks the end
        self._readers: list[Callable[[str | None], object]] = []
        self._result: Future[Answer] = executor.submit(produce, self._emit, self._cancelled)
        self._result.add_done_callback(lambda _: self._emit(None))

    @property
    def answer(self) -> Answer:
        """Waits for the end. Raises `concurrent.futures.CancelledError` if cancelled before the first token."""
        try:
            return self._result.result()
        except KeyboardInterrupt:
            self.cancel()
            raise

    @property
    def done(self) -> bool:
        return self._result.done()

    async def aanswer(self) -> Answer:
        async for _ in self:
            pass
        return self.answer

    def cancel(self) -> None:
        self._cancelled.set()
        self._result.cancel()

    def __iter__(self) -> Iterator[str]:
        queue: SimpleQueue[str | None] = SimpleQueue()
        self._subscribe(queue.put)
        with self:
            yield from iter(queue.get, None)
            self._raise_failure()

    async def __aiter__(self) -> AsyncIterator[str]:
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[str | None] = asyncio.Queue()

        def deliver(piece: str | None) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, piece)

        self._subscribe(deliver)
        with self:
            while (piece := await queue.get()) is not None:
                yield piece
            self._raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _raise_failure(self) -> None:
        if not self._cancelled.is_set():
            self._result.result()

    def _subscribe(self, reader: Callable[[str | None], object]) -> None:
        with self._lock:
            for piece in self._pieces:
                reader(piece)
            self._readers.append(reader)

    def _emit(self, piece: str | None) -> None:
        with self._lock:
            self._pieces.append(piece)
            for reader in self._readers:
                reader(piece)
