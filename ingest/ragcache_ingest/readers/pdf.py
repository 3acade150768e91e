"""A PDF's text layer, page by page."""

import threading
from contextlib import closing

import pypdfium2
from pypdfium2 import raw

from ragcache.knowledge.records import Section
from ragcache.knowledge.validation import MAX_TEXT_BYTES
from ragcache_ingest.readers.base import Reading, UnreadableFileError, tidy, too_much_text

MAX_PAGES = 10_000
SCANNED_PAGES = "pages_without_text"
"""Metadata: how many pages hold a picture and no text."""

_pdfium_lock = threading.Lock()


def read(data: bytes) -> Reading:
    parts: list[str] = []
    sections: list[Section] = []
    length = scanned = 0
    with _pdfium_lock, closing(_open(data)) as document:
        if len(document) > MAX_PAGES:
            raise UnreadableFileError(f"It is too large, over the limit of {MAX_PAGES:,} pages: split the file.")
        for index in range(len(document)):
            with closing(document[index]) as page, closing(page.get_textpage()) as layer:
                if text := tidy(layer.get_text_bounded()).strip():
                    sections.append(Section(length, {"page": index + 1}))
                    parts.append(text + "\n\n")
                    length += len(parts[-1])
                else:
                    scanned += any(True for _ in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
            if length > MAX_TEXT_BYTES:
                raise too_much_text()
    if not parts:
        raise UnreadableFileError("It has no text layer, as in a scanned document: run OCR on it first.")
    return Reading("".join(parts), sections, {SCANNED_PAGES: scanned} if scanned else {})


def _open(data: bytes) -> pypdfium2.PdfDocument:
    try:
        return pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise UnreadableFileError("It is encrypted: save a copy without the password.") from None
        raise
