"""Checks on what callers hand in, made before anything is written."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date
from typing import Any

from ragcache import options
from ragcache.errors import InputError
from ragcache.knowledge.headings import heading_sections
from ragcache.knowledge.records import Document, Section

MAX_ID_CHARS = 4096
MAX_TEXT_BYTES = 16 * 2**20
"""As UTF-8. A document's record holds its text and must fit one request, which Qdrant limits to 32 MiB."""
MAX_METADATA_CHARS = 16 * 2**10
"""As JSON. Every chunk carries a copy."""
MAX_METADATA_DEPTH = 32


def clean_text(text: str, what: str = "text") -> str:
    """Return `text` with each surrogate, which no tokenizer or store accepts, replaced by U+FFFD."""
    if not isinstance(text, str):
        raise InputError(f"The {what} must be a string, not {type(text).__name__}.")
    try:
        text.encode()  # ten times as quick as searching
    except UnicodeEncodeError:
        return options.clean_text(text)
    return text


def clean_texts(texts: Iterable[str]) -> list[str]:
    """Return `texts` cleaned and stripped."""
    if isinstance(texts, str):
        raise InputError("Pass a list of texts, not one string.")
    return [clean_text(text).strip() for text in texts]


def clean_id(document_id: str) -> str:
    """Return the id with surrogates spelled out, so that ids that differ stay different."""
    if not isinstance(document_id, str) or not document_id.strip() or len(document_id) > MAX_ID_CHARS:
        raise InputError(f"A document id must be a string of 1 to {MAX_ID_CHARS} characters, not {document_id!r:.60}.")
    return document_id.encode(errors="backslashreplace").decode()


def check_size(text: str) -> None:
    """Refuse a text that is too long to be one document."""
    if len(text) > MAX_TEXT_BYTES or len(text.encode(errors="replace")) > MAX_TEXT_BYTES:
        raise InputError(f"The text is over the limit of {MAX_TEXT_BYTES >> 20} MiB: split it into several documents.")


def clean_document(document: Document) -> Document:
    """Return the document as it will be stored, with its sections filled in."""
    document_id, text = clean_id(document.document_id), clean_text(document.text)
    check_size(text)
    if document.sections is None:
        sections = heading_sections(text)
    else:
        sections = [Section(section.start, _clean_metadata(section.metadata)) for section in document.sections]
        starts = [0, *(section.start for section in sections), len(text)]
        if starts != sorted(starts):
            raise InputError(f"The sections of {document_id} must start inside its text, in order.")
    return replace(
        document,
        document_id=document_id,
        text=text,
        metadata=_clean_metadata(document.metadata),
        sections=sections,
        origin=document.origin and clean_text(document.origin, "origin"),
        fingerprint=clean_text(document.fingerprint, "fingerprint"),
    )


def _clean_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(metadata, Mapping):
        raise InputError(f"Metadata must be a dict, not {type(metadata).__name__}.")
    if not metadata:
        return {}
    try:
        encoded = json.dumps(dict(metadata), ensure_ascii=False, allow_nan=False, default=_iso_date)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Metadata must hold only JSON values and dates: {error}.") from error
    if len(encoded) > MAX_METADATA_CHARS:
        raise InputError(f"Metadata is over the limit of {MAX_METADATA_CHARS} characters as JSON: shorten it.")
    cleaned = dict(json.loads(clean_text(encoded)))
    if not _is_shallow(cleaned, MAX_METADATA_DEPTH):
        raise InputError(f"Metadata is nested more than {MAX_METADATA_DEPTH} deep: flatten it.")
    return cleaned


def _is_shallow(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(one, levels - 1) for one in inner)


def _iso_date(value: object) -> str:
    if isinstance(value, date):
        return value.isoformat()
    raise TypeError(f"it has a {type(value).__name__}")
