"""Writes documents to Qdrant: stage the new chunks, switch the records, then delete the chunks that no record names.

The ids of all chunks involved go into a journal first, so the last step can be finished after a crash at any point.
"""

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from qdrant_client import models

from ragcache.knowledge.catalog import Catalog, Entry, Record, slices
from ragcache.knowledge.collection import Collection
from ragcache.knowledge.cutting import Piece, cut, version_of
from ragcache.knowledge.folder import Folder
from ragcache.knowledge.payloads import to_payload
from ragcache.knowledge.records import Changes, Document
from ragcache.knowledge.validation import clean_document
from ragcache.knowledge.vectors import VectorSpace

_BATCH_DOCUMENTS = 128
_BATCH_CHARS = 2**18
_EMBEDDED_AT_ONCE = 256
_POINTS_PER_REQUEST = 32  # searches in local mode wait for one request at most


@dataclass
class Outcome:
    """What a run of writes has done so far."""

    changes: Changes = field(default_factory=Changes)
    owned: set[str] = field(default_factory=set)
    """The spans of the documents given."""
    released: set[str] = field(default_factory=set)
    """Spans that may have lost their last owner."""


@dataclass(frozen=True)
class _Plan:
    document: Document
    record: Record
    staged: list[tuple[str, Piece]]


def batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Checked documents, a few at a time, with no id twice in a batch."""
    batch: dict[str, Document] = {}
    chars = 0
    for document in map(clean_document, documents):
        chars += len(document.text)
        if batch and (document.document_id in batch or chars > _BATCH_CHARS or len(batch) == _BATCH_DOCUMENTS):
            yield list(batch.values())
            batch, chars = {}, len(document.text)
        batch[document.document_id] = document
    if batch:
        yield list(batch.values())


class Writer:
    """Thread-safe: batches are written one at a time."""

    def __init__(
        self, folder: Folder, collection: Collection, catalog: Catalog, space: VectorSpace, chunk_size: int
    ) -> None:
        self._folder = folder
        self._collection = collection
        self._catalog = catalog
        self._space = space
        self._chunk_size = chunk_size
        self._lock = threading.RLock()

    def preview(self, batch: list[Document], outcome: Outcome) -> list[str]:
        """Count what `write` would do, and return the texts of the chunks that it would add."""
        plans = self._plan(batch, self._catalog.fetch([document.document_id for document in batch]), outcome)
        return [piece.chunk.text for plan in plans for _, piece in plan.staged]

    def write(self, batch: list[Document], outcome: Outcome, admit: Callable[[list[str]], None]) -> None:
        """Add or replace documents. `admit` hears of new texts before a search can find them."""
        with self._lock:
            current = self._catalog.fetch([document.document_id for document in batch])
            plans = self._plan(batch, current, outcome)
            if not plans:
                return
            self._space.prepare(self._folder.manifest.tenant)
            staged = [one for plan in plans for one in plan.staged]
            self._collection.index(piece.chunk.metadata for _, piece in staged)
            records = [plan.record for plan in plans]
            with self._journal([*records, *(current[r.document_id] for r in records if r.document_id in current)]):
                for some in slices(staged, _EMBEDDED_AT_ONCE):
                    self._stage(some)
                self._catalog.switch([(plan.document, plan.record) for plan in plans], current)
            admit([piece.chunk.text for _, piece in staged])

    def remove(self, document_ids: list[str], outcome: Outcome, *, dry_run: bool = False) -> None:
        for some in slices(dict.fromkeys(document_ids), _BATCH_DOCUMENTS):
            with self._lock:
                records = list(self._catalog.fetch(some).values())
                outcome.released.update(span for record in records for span in record.spans())
                if records and not dry_run:
                    with self._journal(records):
                        self._catalog.delete(records)
                outcome.changes.removed += len(records)

    def settle(self) -> None:
        """Delete the journal's chunks that no record names."""
        with self._lock:
            with self._folder.state() as state:
                pending = state.execute("SELECT document, points FROM pending").fetchall()
            if not pending:
                return
            records = self._catalog.refresh({document_id for document_id, _ in pending})
            named = {entry.point for record in records.values() for entry in record.entries()}
            unnamed = {point for _, points in pending for point in points.split()} - named
            for some in slices(unnamed if self._collection.stamp else (), _POINTS_PER_REQUEST):
                self._collection.qdrant.delete(self._collection.name, some)
            with self._folder.state() as state:
                state.execute("DELETE FROM pending")

    @contextmanager
    def _journal(self, records: list[Record]) -> Iterator[None]:
        rows = [(record.document_id, " ".join(entry.point for entry in record.entries())) for record in records]
        with self._folder.state() as state:
            state.executemany("INSERT INTO pending VALUES (?, ?)", rows)
        try:
            yield
            self.settle()
        except BaseException:
            # Not settled now: a request that timed out may still land. The next write or opening does it.
            self._catalog.distrust()
            raise

    def _plan(self, batch: list[Document], current: dict[str, Record], outcome: Outcome) -> list[_Plan]:
        plans = []
        for document in batch:
            old = current.get(document.document_id)
            version = version_of(document, self._chunk_size)
            staged: list[tuple[str, Piece]] = []
            if old and old.version == version:
                outcome.changes.unchanged += 1
                entries = old.entries()
            else:
                outcome.changes.updated += bool(old)
                outcome.changes.added += not old
                entries, staged = self._entries(document, old)
                outcome.released |= (old.spans() if old else set()) - {entry.span for entry in entries}
            outcome.owned.update(entry.span for entry in entries if entry.span)
            state = version, document.origin, document.fingerprint
            if not old or (old.version, old.origin, old.fingerprint) != state:
                record = Record(
                    document_id=document.document_id,
                    revision=uuid.uuid4().hex,
                    version=version,
                    origin=document.origin,
                    fingerprint=document.fingerprint,
                    chunk_size=self._chunk_size,
                    characters=len(document.text),
                    metadata=dict(document.metadata),
                    chunks="\n".join(map(",".join, entries)),
                )
                plans.append(_Plan(document, record, staged))
        return plans

    def _entries(self, document: Document, old: Record | None) -> tuple[list[Entry], list[tuple[str, Piece]]]:
        """All of the document's chunks, and those of them that are not stored yet."""
        kept = {entry.content: entry for entry in old.entries()} if old else {}
        entries, staged = [], []
        for piece in cut(document, self._chunk_size, self._space.embedder.reads_whole):
            entry = kept.get(piece.content)
            if entry is None:
                entry = Entry(str(uuid.uuid4()), piece.content, piece.span)
                staged.append((entry.point, piece))
            entries.append(entry)
        return entries, staged

    def _stage(self, staged: list[tuple[str, Piece]]) -> None:
        vectors = self._vectors([piece for _, piece in staged])
        for some in slices(staged, _POINTS_PER_REQUEST):
            points = [
                models.PointStruct(id=id, vector=vectors[piece.chunk.text], payload=to_payload(piece.chunk, piece.span))
                for id, piece in some
            ]
            with self._collection.qdrant.session() as client:
                client.upsert(self._collection.name, points)

    def _vectors(self, pieces: list[Piece]) -> dict[str, Any]:
        """By text. A text that is stored already, under any document, is not embedded again."""
        vectors: dict[str, Any] = {}
        if known := self._catalog.points({piece.span for piece in pieces if piece.span}):
            with self._collection.qdrant.session() as client:
                stored = client.retrieve(self._collection.name, list(known.values()), ["page_content"], True)
            vectors = {(point.payload or {})["page_content"]: point.vector for point in stored}
        if new := list(dict.fromkeys(piece.chunk.text for piece in pieces if piece.chunk.text not in vectors)):
            vectors.update(zip(new, self._space.embedder.passages(new).tolist(), strict=True))
        return vectors
