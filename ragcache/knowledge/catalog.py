"""The documents' records. A chunk counts only while its document's record names it, so a record is the switch."""

import threading
import uuid
from collections.abc import Collection as Sized
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from qdrant_client import models

from ragcache.knowledge.collection import Collection
from ragcache.knowledge.filters import matching
from ragcache.knowledge.payloads import SPAN_FIELD
from ragcache.knowledge.records import Document, DocumentInfo, Section

_NAMESPACE = uuid.UUID("7f1d3c0e-5b0a-4f6e-9d57-3a6c2e8b41d9")
_WITHOUT_SOURCE = models.PayloadSelectorExclude(exclude=["text", "sections"])
_IDS_PER_REQUEST = 256


class Entry(NamedTuple):
    """A chunk as its record lists it."""

    point: str
    """Its id in Qdrant. New for every chunk written, so that no two writes ever touch one point."""
    content: str
    """A hash of its id and metadata."""
    span: str
    """The id of its KV; empty if it is too short to have any."""


@dataclass(frozen=True, slots=True)
class Record:
    """A document without its source text."""

    document_id: str
    revision: str
    """New for every write, which succeeds only if the revision that it read is still there."""
    version: str
    """A hash of all that the chunks are made from."""
    origin: str | None
    fingerprint: str
    chunk_size: int
    characters: int
    metadata: dict[str, Any]
    chunks: str
    """One line for each `Entry`. As a string it is quick to copy and to search."""

    @property
    def chunk_count(self) -> int:
        return len(self.chunks.split())

    def info(self) -> DocumentInfo:
        return DocumentInfo(self.document_id, self.chunk_count, self.characters, deepcopy(self.metadata), self.origin)

    def entries(self) -> list[Entry]:
        return [Entry(*line.split(",")) for line in self.chunks.split()]

    def spans(self) -> set[str]:
        return {entry.span for entry in self.entries() if entry.span}


def record_id(document_id: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, document_id))


def slices(items: Sized[Any], size: int) -> Iterator[list[Any]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


class Catalog:
    """Thread-safe. Keeps a copy of the records in memory, which it trusts only where nobody else can write."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._qdrant = collection.qdrant
        self._lock = threading.Lock()
        self._records: dict[str, Record] | None = None
        self._points: dict[str, set[str]] = {}

    def fetch(self, document_ids: Sized[str]) -> dict[str, Record]:
        """The records that exist, as Qdrant has them now."""
        points = self._retrieve(document_ids, _WITHOUT_SOURCE)
        return {payload["document_id"]: Record(**payload) for payload in points}

    def document(self, document_id: str) -> Document | None:
        for found in self._retrieve([document_id], True):
            sections = [Section(**section) for section in found["sections"]]
            return Document(
                document_id, found["text"], found["metadata"], sections, found["origin"], found["fingerprint"]
            )
        return None

    def _retrieve(self, document_ids: Sized[str], fields: Any) -> Iterator[dict[str, Any]]:
        for some in slices(document_ids if self._collection.stamp else (), _IDS_PER_REQUEST):
            with self._qdrant.session() as client:
                points = client.retrieve(self._collection.records, [record_id(one) for one in some], fields)
            yield from (point.payload or {} for point in points)

    def switch(self, writes: list[tuple[Document, Record]], current: dict[str, Record]) -> None:
        """Write records. Where another process has written since `current` was read, its record stays."""
        new, replacing, revisions = [], [], []
        for document, record in writes:
            source = {"text": document.text, "sections": [asdict(section) for section in document.sections or ()]}
            payload = {name: getattr(record, name) for name in Record.__slots__} | source
            point = models.PointStruct(id=record_id(record.document_id), vector={}, payload=payload)
            if old := current.get(record.document_id):
                replacing.append(point)
                revisions.append(old.revision)
            else:
                new.append(point)
        with self._qdrant.session() as client:
            if new:
                client.upsert(self._collection.records, new, update_mode=models.UpdateMode.INSERT_ONLY)
            if replacing:
                self._qdrant.erase_overwritten(self._collection.records)
                client.upsert(
                    self._collection.records,
                    replacing,
                    update_filter=models.Filter(must=[matching("revision", revisions)]),
                    update_mode=models.UpdateMode.UPDATE_ONLY,
                )

    def delete(self, records: Sized[Record]) -> None:
        """Delete records, except those that another process has replaced."""
        unchanged = models.Filter(must=[matching("revision", [record.revision for record in records])])
        ids = [record_id(record.document_id) for record in records]
        self._qdrant.delete(self._collection.records, ids if self._qdrant.exclusive else unchanged)

    def refresh(self, document_ids: Sized[str]) -> dict[str, Record]:
        """`fetch`, and bring the copy in memory up to date with it."""
        with self._lock:
            found = self.fetch(document_ids)
            if self._records is not None:
                for document_id in document_ids:
                    self._replace(self._records, document_id, found.get(document_id))
            return found

    def distrust(self) -> None:
        """Read the records again before they are next used: a write stopped midway."""
        with self._lock:
            self._records = None

    def records(self) -> list[Record]:
        with self._lock:
            if not self._qdrant.exclusive:
                self._records = None
            return list(self._load().values())

    def spans(self) -> list[str]:
        """The spans that documents own, as of the last call of `records` or this process's last write."""
        with self._lock:
            self._load()
            return list(self._points)

    def points(self, spans: Iterable[str]) -> dict[str, str]:
        """For each of the spans that a document owns, the id of a chunk that has its text."""
        if self._qdrant.exclusive:
            with self._lock:
                self._load()
                return {span: next(iter(self._points[span])) for span in spans if span in self._points}
        found = {}
        for some in slices(list(spans) if self._collection.stamp else (), _IDS_PER_REQUEST):
            where = models.Filter(must=[matching(SPAN_FIELD, some)])
            for point in self._qdrant.scroll(self._collection.name, [SPAN_FIELD], where):
                found[(point.payload or {})[SPAN_FIELD]] = str(point.id)
        return found

    def _load(self) -> dict[str, Record]:
        if self._records is None:
            records: dict[str, Record] = {}
            self._points = {}
            if self._collection.stamp:
                for point in self._qdrant.scroll(self._collection.records, _WITHOUT_SOURCE):
                    record = Record(**(point.payload or {}))
                    self._replace(records, record.document_id, record)
            self._records = records
        return self._records

    def _replace(self, records: dict[str, Record], document_id: str, record: Record | None) -> None:
        if old := records.pop(document_id, None):
            for point, _, span in old.entries():
                if span:
                    self._points[span].discard(point)
                    if not self._points[span]:
                        del self._points[span]
        if record:
            records[document_id] = record
            for point, _, span in record.entries():
                if span:
                    self._points.setdefault(span, set()).add(point)
