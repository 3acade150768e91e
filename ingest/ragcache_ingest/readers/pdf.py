"""A PDF's text layer, page by page."""

import json
import subprocess
import sys

from ragcache.knowledge.records import Section
from ragcache.knowledge.validation import MAX_TEXT_BYTES
from ragcache_ingest.readers import pdf_pages
from ragcache_ingest.readers.base import Reading, UnreadableFileError, tidy, too_much_text

MAX_PAGES = 10_000
MAX_MEMORY_BYTES = 2**30
MAX_SECONDS = 300
SCANNED_PAGES = "pages_without_text"
"""Metadata: how many pages hold a picture and no text."""


def read(data: bytes) -> Reading:
    parts: list[str] = []
    sections: list[Section] = []
    length = scanned = 0
    for number, (layer, has_picture) in enumerate(_pages(data), 1):
        if text := tidy(layer).strip():
            sections.append(Section(length, {"page": number}))
            parts.append(text + "\n\n")
            length += len(parts[-1])
        else:
            scanned += has_picture
    if not parts:
        raise UnreadableFileError("It has no text layer, as in a scanned document: run OCR on it first.")
    return Reading("".join(parts), sections, {SCANNED_PAGES: scanned} if scanned else {})


def _pages(data: bytes) -> list[tuple[str, bool]]:
    limits = MAX_MEMORY_BYTES, MAX_SECONDS, MAX_PAGES, MAX_TEXT_BYTES
    # -P keeps the other readers off its import path. In a session of its own, Ctrl-C cannot pass for a broken file.
    command = [sys.executable, "-P", pdf_pages.__file__, *map(str, limits)]
    done = subprocess.run(command, input=data, capture_output=True, start_new_session=True)
    match done.returncode:
        case 0:
            return [json.loads(line) for line in done.stdout.splitlines()]
        case pdf_pages.ENCRYPTED:
            raise UnreadableFileError("It is encrypted: save a copy without the password.")
        case pdf_pages.TOO_MANY_PAGES:
            raise UnreadableFileError(f"It is too large, over the limit of {MAX_PAGES:,} pages: split the file.")
        case pdf_pages.TOO_MUCH_TEXT:
            raise too_much_text()
        case 1:
            raise ValueError(done.stderr.decode(errors="replace").splitlines()[-1])
    raise UnreadableFileError(
        f"It is broken, or over the limit of {MAX_MEMORY_BYTES >> 20:,} MiB or {MAX_SECONDS} seconds to read: "
        "split it or save it again."
    )
