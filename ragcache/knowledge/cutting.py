"""From a document to its chunks and their ids."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ragcache.knowledge.chunker import split
from ragcache.knowledge.payloads import Chunk
from ragcache.knowledge.records import Document, Section
from ragcache.prompt.recognise import MIN_SPAN_CHARS
from ragcache.store.keys import span_id


class Piece(NamedTuple):
    chunk: Chunk
    content: str
    """A hash of the chunk's id and metadata: a stored chunk with the same one need not be written again."""
    span: str


def span_of(text: str) -> str:
    """The id of the text's KV, or "" if it is too short to have any."""
    return span_id(text) if len(text.strip()) >= MIN_SPAN_CHARS else ""


def version_of(document: Document, chunk_size: int) -> str:
    """A hash of everything that `cut` reads."""
    sections = [(section.start, section.metadata) for section in document.sections or ()]
    return _digest(json.dumps([chunk_size, document.metadata, sections], sort_keys=True), document.text)


def cut(document: Document, chunk_size: int, fits: Callable[[str], bool]) -> Iterator[Piece]:
    """A chunk's id depends on its document's id and its own text, not on its place."""
    sections = [Section(0), *(document.sections or ())]
    ends = [*(section.start for section in sections[1:]), len(document.text)]
    seen: Counter[str] = Counter()
    for section, end in zip(sections, ends, strict=True):
        metadata = {**section.metadata, **document.metadata}
        encoded = json.dumps(metadata, sort_keys=True)
        for text in split(document.text[section.start : end], chunk_size, fits):
            seen[text] += 1
            chunk_id = _digest(document.document_id, str(seen[text]), text)
            yield Piece(
                Chunk(document.document_id, chunk_id, text, metadata), _digest(chunk_id, encoded), span_of(text)
            )


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
