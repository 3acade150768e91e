"""`RemoteRagCache`: the interface of `RagCache`, over HTTP."""

import socket
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from pydantic import TypeAdapter

from ragcache.errors import BackendError
from ragcache.interface import Filter, Interface
from ragcache.knowledge.records import Changes, Document, DocumentInfo, Followed, Progress, Status
from ragcache.knowledge.validation import clean_id, clean_texts
from ragcache.lazy import once
from ragcache.options import Message, Options
from ragcache.records import Answer, Hit
from ragcache.remote.connection import Connection, NotFoundError, encode
from ragcache.stream import Emit, Stream

BATCH_BYTES = 8 * 2**20
MAX_STREAMS = 256
_adapter = cache(TypeAdapter)


class RemoteRagCache(Interface):
    """A knowledge base at a server's URL, or in a folder (a `Path`) that a server or a `--watch` has open.

    `api_key` defaults to `RAGCACHE_API_KEY`. After `cancel`, a stream's `answer` raises `CancelledError`.
    """

    def __init__(self, place: str | Path, api_key: str | None = None) -> None:
        self._server = Connection(place, api_key)
        self._readers = ThreadPoolExecutor(MAX_STREAMS, "ragcache-remote")

    @once
    def served(self) -> dict[str, Any]:
        """The settings with which the server runs."""
        return dict(self._server.get("settings"))

    @property
    def model(self) -> str:
        return str(self.served["model"])

    @property
    def context_window(self) -> int:
        return int(self.served["context_window"])

    def upsert_many(self, documents: Iterable[Document], *, progress: Progress | None = None) -> Changes:
        return _total(self._run(Changes, "documents", progress, documents=batch) for batch, _ in _batches(documents))

    def sync(
        self,
        documents: Iterable[Document] = (),
        remove: Sequence[str] = (),
        *,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Changes:
        gone = [remove] if isinstance(remove, str) else list(remove)
        return _total(
            self._run(Changes, "sync", progress, documents=batch, remove=gone if last else [], dry_run=dry_run)
            if last or dry_run
            else self._run(Changes, "documents", progress, documents=batch)
            for batch, last in _batches(documents)
        )

    def remove(self, *document_ids: str) -> int:
        return int(self._server.post("remove", document_ids=document_ids)["removed"])

    def follow(self, *, progress: Progress | None = None) -> Followed:
        return self._run(Followed, "follow", progress)

    def precompute(self, texts: Iterable[str], wait: bool = True) -> Changes:
        batches = _batches(clean_texts(texts))
        return _total(Changes(**self._server.post("precompute", texts=batch, wait=wait)) for batch, _ in batches)

    def forget(self, texts: Iterable[str]) -> int:
        return sum(self._server.post("forget", texts=batch)["removed"] for batch, _ in _batches(clean_texts(texts)))

    def pin(self, *document_ids: str, days: float | None = None) -> int:
        return int(self._server.post("pin", document_ids=document_ids, days=days)["pinned"])

    def expect(self, prompts: Sequence[str]) -> None:
        for batch, _ in _batches(clean_texts(prompts)):
            self._server.post("expect", texts=batch)

    def document(self, document_id: str) -> Document | None:
        with suppress(NotFoundError):
            return _parse(Document, self._server.get("document", id=clean_id(document_id)))
        return None

    def documents(self, limit: int = 100, after: str | None = None) -> list[DocumentInfo]:
        return _parse(list[DocumentInfo], self._server.get("documents", limit=limit, after=after))

    def origins(self) -> dict[str, dict[str, str]]:
        return dict(self._server.get("origins"))

    def status(self) -> Status:
        return _parse(Status, self._server.get("status"))

    def search(self, question: str, k: int = 8, filter: Filter | None = None) -> list[Hit]:
        return _parse(list[Hit], self._server.post("search", question=question, k=k, filter=filter))

    def stream_ask(self, question: str, k: int = 8, filter: Filter | None = None, **options: Any) -> Stream:
        return self._stream("ask", options, question=question, k=k, filter=filter)

    def stream_chat(self, messages: Sequence[Message], **options: Any) -> Stream:
        return self._stream("chat", options, messages=messages)

    def stream_complete(self, prompt: str, **options: Any) -> Stream:
        return self._stream("complete", options, prompt=prompt)

    def close(self) -> None:
        """Waits for running answers. The server goes on."""
        self._readers.shutdown()
        self._server.close()

    def _stream(self, path: str, options: dict[str, Any], **subject: Any) -> Stream:
        response = self._server.stream(path, **Options.parse(options).model_dump(exclude_unset=True) | subject)
        try:
            return _RemoteStream(response, self._server.events(response), self._readers)
        except BaseException:
            response.close()
            raise

    def _run[T](self, kind: type[T], path: str, progress: Progress | None, **body: Any) -> T:
        with closing(self._server.stream(path, **body)) as response:
            events = self._server.events(response)
            while "result" not in (event := next(events)):
                if progress:
                    progress(event["done"], event["total"])
        return _parse(kind, event["result"])


class _RemoteStream(Stream):
    def __init__(self, response: httpx.Response, events: Iterator[dict[str, Any]], readers: Executor) -> None:
        self._events = events
        self._socket = response.extensions["network_stream"].get_extra_info("socket")
        super().__init__(self._read, readers, _parse(list[Hit], next(events)["sources"]))
        self._result.add_done_callback(lambda _: response.close())

    def cancel(self) -> None:
        """Hanging up stops the server's generation, and wakes the thread that waits for it."""
        super().cancel()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, emit: Emit, cancelled: threading.Event) -> Answer:
        try:
            while "answer" not in (event := next(self._events)):
                emit(event["text"])
        except BackendError:
            if cancelled.is_set():
                raise CancelledError from None
            raise
        return _parse(Answer, event["answer"])


def _parse[T](kind: type[T], value: Any) -> T:
    parsed: T = _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    return parsed


def _batches[T](items: Iterable[T]) -> Iterator[tuple[list[T], bool]]:
    """Lists that each fit a request, and whether each is the last. There is always one."""
    batch: list[T] = []
    size = 0
    for item in items:
        length = len(encode(item))
        if batch and size + length > BATCH_BYTES:
            yield batch, False
            batch, size = [], 0
        batch.append(item)
        size += length
    yield batch, True


def _total(parts: Iterable[Changes]) -> Changes:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(vars(part))
    return Changes(**total)
