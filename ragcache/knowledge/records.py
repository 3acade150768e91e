"""What the write side takes and returns. `dataclasses.asdict` turns each into JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Progress = Callable[[int, int], None]
"""Called with the number of chunks whose KV is done so far, and the number that lacked it."""


@dataclass(frozen=True)
class Section:
    """A stretch of a document, from `start` to the next section. No chunk crosses into another section."""

    start: int
    metadata: dict[str, Any] = field(default_factory=dict)
    """Added to the hits from this section: its page, sheet or heading."""


@dataclass(frozen=True)
class Document:
    """A text to index."""

    document_id: str
    text: str
    metadata: Mapping[str, Any] = field(default_factory=dict)
    sections: list[Section] | None = None
    """Left out: one for each Markdown heading."""
    origin: str | None = None
    """The folder or other source that the document is synced from."""
    fingerprint: str = ""
    """The source's state when it was read. `RagCache.origins` hands it back, so that a sync can skip the source."""


@dataclass(frozen=True)
class DocumentInfo:
    """A line of the list of documents."""

    document_id: str
    chunks: int
    characters: int
    metadata: dict[str, Any]
    origin: str | None


@dataclass
class Changes:
    """What a write did, or in a dry run would do."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    removed: int = 0
    computed_chunks: int = 0
    computed_tokens: int = 0
    computed_bytes: int = 0
    cold_chunks: int = 0
    """Chunks left without KV because it did not fit the disk budget."""


@dataclass(frozen=True)
class Followed:
    """What one pass over the collection found and did."""

    chunks: int
    computed_chunks: int
    computed_tokens: int
    dropped: int
    """KV entries erased because their text has left the collection."""
    in_grace: int
    """KV entries whose text has left, kept until the grace period ends."""


@dataclass(frozen=True)
class KVStatus:
    """The stored KV. Chunks with equal text share one entry."""

    entries: int
    bytes: int
    room_bytes: int
    coverage: float
    """The share of the distinct chunk texts that have KV. Texts too short to get KV do not count."""


@dataclass(frozen=True)
class Status:
    """A knowledge base's size and settings."""

    documents: int
    chunks: int
    loose_spans: int
    kv: KVStatus
    model: str | None
    embedder: str | None
    collection: str
