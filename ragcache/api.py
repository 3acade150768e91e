"""`RagCache`: a knowledge base whose answers start from stored KV."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qdrant_client import QdrantClient

from ragcache.engine import Engine
from ragcache.errors import InputError
from ragcache.interface import Interface
from ragcache.knowledge.base import KnowledgeBase
from ragcache.knowledge.embedder import EmbedFunction
from ragcache.knowledge.filters import MetadataFilter
from ragcache.knowledge.keeper import by_span
from ragcache.knowledge.opening import read_settings
from ragcache.knowledge.records import Changes, Document, DocumentInfo, Followed, Progress, Status
from ragcache.knowledge.search import search
from ragcache.knowledge.validation import clean_id, clean_text, clean_texts
from ragcache.options import Message, Options, text_of
from ragcache.prompt.rag import rag_messages
from ragcache.prompt.recognise import Recogniser
from ragcache.records import Hit
from ragcache.remote import find_owner
from ragcache.stream import Stream

FOR_GOOD_DAYS = 100_000


class RagCache(Interface):
    """A knowledge base in `folder`, which is made if need be and locked until `close`. Thread-safe.

    `qdrant` is a server's URL or a client, which stays open; by default Qdrant runs inside the folder. `embedder` is a
    sentence-transformers name, or a function from a list of texts to their vectors. `settings` are the fields of
    `Settings`. The model is remembered from the first write; `switch_model` allows another and erases the old KV.

    If `folder` is a server's URL, or `ragcache serve` or `--watch` has it open, the result is a `RemoteRagCache`.
    """

    def __new__(cls, folder: str | os.PathLike[str] = "kb", **settings: Any) -> Any:
        return find_owner(folder, settings) or super().__new__(cls)

    def __init__(
        self,
        folder: str | os.PathLike[str] = "kb",
        *,
        qdrant: str | os.PathLike[str] | QdrantClient | None = None,
        embedder: str | os.PathLike[str] | EmbedFunction | None = None,
        switch_model: bool = False,
        **settings: Any,
    ) -> None:
        client = qdrant if isinstance(qdrant, QdrantClient) else None
        embed = embedder if callable(embedder) else None
        self.folder = Path(folder).expanduser().absolute()
        self.settings = read_settings(
            {"qdrant": None if client else qdrant, "embedder": None if embed else embedder, **settings}
        )
        self._base = KnowledgeBase(self.folder, self.settings, client, embed, switch_model=switch_model)
        self._idle = threading.Condition()
        self._running = 0
        self._closed = False

    @property
    def engine(self) -> Engine:
        return self._base.engine

    @property
    def model(self) -> str:
        return self.engine.model

    @property
    def context_window(self) -> int:
        return self.engine.context_window

    def upsert_many(self, documents: Iterable[Document], *, progress: Progress | None = None) -> Changes:
        """`upsert` in batches. `documents` is read as needed; if one is refused, some before it may be stored."""
        with self._open() as base:
            return base.write(documents, [], warm_all=False, progress=progress)

    def sync(
        self,
        documents: Iterable[Document] = (),
        remove: Sequence[str] = (),
        *,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Changes:
        """Upsert some documents, remove others, then compute the KV that any document in the knowledge base lacks."""
        gone = [clean_id(document_id) for document_id in ([remove] if isinstance(remove, str) else remove)]
        with self._open() as base:
            if dry_run:
                return base.preview(documents, gone)
            return base.write(documents, gone, warm_all=True, progress=progress)

    def remove(self, *document_ids: str) -> int:
        """Erase documents, and the KV that nothing else refers to. Returns how many of them existed."""
        with self._open() as base:
            return base.write((), list(map(clean_id, document_ids)), warm_all=False, progress=None).removed

    def follow(self, *, progress: Progress | None = None) -> Followed:
        """Catch up once with what other programs or processes did to the collection. It never writes to Qdrant."""
        with self._open() as base:
            return base.follow(progress)

    def precompute(self, texts: Iterable[str], wait: bool = True) -> Changes:
        """Store KV for passages that recur in prompts, until `forget` or until they go unused for `loose_ttl`.

        With `wait=False` it returns at once, counts nothing, and leaves alone the texts that a document owns.
        """
        with self._open() as base:
            if wait:
                return base.upkeep.keep(clean_texts(texts))
            base.upkeep.offer(clean_texts(texts))
            return Changes()

    def forget(self, texts: Iterable[str]) -> int:
        """Undo `precompute`. Returns how many of the texts were kept by it."""
        with self._open() as base:
            return base.upkeep.forget(by_span(clean_texts(texts)))

    def pin(self, *document_ids: str, days: float | None = None) -> int:
        if days is not None and not 0 <= days <= FOR_GOOD_DAYS:
            raise InputError(f"days must be from 0 to {FOR_GOOD_DAYS:,}, or left out to pin for good.")
        until = 0 if days == 0 else time.time() + 86_400 * (days or FOR_GOOD_DAYS)
        with self._open() as base:
            return base.pin(set(map(clean_id, document_ids)), until)

    def expect(self, prompts: Sequence[str]) -> None:
        with self._open() as base:
            base.foresight.expect(clean_texts(prompts))

    def document(self, document_id: str) -> Document | None:
        with self._open() as base:
            return base.catalog.document(clean_id(document_id))

    def documents(self, limit: int = 100, after: str | None = None) -> list[DocumentInfo]:
        """A page of the documents, by id. For the next page, pass the last id as `after`."""
        if limit < 1:
            raise InputError(f"limit must be at least 1, not {limit}.")
        with self._open() as base:
            records = {record.document_id: record for record in base.catalog.records()}
        page = sorted(document_id for document_id in records if after is None or document_id > after)[:limit]
        return [records[document_id].info() for document_id in page]

    def origins(self) -> dict[str, dict[str, str]]:
        """For each origin, its documents' fingerprints by id. One that was cut to another `chunk_size` has ""."""
        found: dict[str, dict[str, str]] = {}
        with self._open() as base:
            for record in base.catalog.records():
                if record.origin is not None:
                    current = record.chunk_size == self.settings.chunk_size
                    found.setdefault(record.origin, {})[record.document_id] = record.fingerprint if current else ""
        return found

    def status(self) -> Status:
        with self._open() as base:
            return base.status()

    def search(self, question: str, k: int = 8, filter: MetadataFilter | None = None) -> list[Hit]:
        """The `k` nearest chunks whose metadata meets `filter`, such as `{"team": "hr", "year": {"gte": 2024}}`."""
        with self._open() as base:
            return search(base.collection, base.catalog, base.space, question, k, filter)

    def stream_ask(self, question: str, k: int = 8, filter: MetadataFilter | None = None, **options: Any) -> Stream:
        started = time.perf_counter()
        question = clean_text(question, "question")
        parsed = Options.parse({**options, "question": question.strip()})
        hits = self.search(question, k, filter)
        if not hits and filter:
            raise InputError("No document matches the filter: loosen it, or leave it out.")
        if not hits:
            raise InputError(f"The knowledge base {self.folder} is empty: add documents with `ragcache ingest PATH`.")
        passages = [hit.text for hit in hits]
        with self._open() as base:
            base.owners.retrieved(passages)
            base.foresight.wait(passages)
            prompt, spans = rag_messages(question, passages), Recogniser(passages)
            return base.engine.stream(prompt, parsed, spans, started=started, sources=hits, on_use=base.upkeep.note_use)

    def stream_chat(self, messages: Sequence[Message], **options: Any) -> Stream:
        if isinstance(messages, str):
            raise InputError('Pass a list of messages, such as [{"role": "user", "content": "..."}].')
        return self._stream(messages, options)

    def stream_complete(self, prompt: str, **options: Any) -> Stream:
        return self._stream(clean_text(prompt, "prompt"), options)

    def close(self) -> None:
        """Wait for running calls, finish background work and unlock the folder. Closing again does nothing."""
        with self._idle:
            if self._closed:
                return
            self._closed = True
            self._idle.wait_for(lambda: not self._running)
        self._base.close()

    def _stream(self, prompt: Sequence[Message] | str, options: dict[str, Any]) -> Stream:
        started = time.perf_counter()
        parsed = Options.parse(options)
        with self._open() as base:
            spans = base.keeper.recogniser()
            base.foresight.wait(map(text_of, [prompt]))
            return base.engine.stream(prompt, parsed, spans, started=started, on_use=base.upkeep.note_use)

    @contextmanager
    def _open(self) -> Iterator[KnowledgeBase]:
        with self._idle:
            if self._closed:
                raise InputError(f"The knowledge base {self.folder} has been closed: open a new RagCache on it.")
            self._running += 1
        try:
            yield self._base
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify_all()
