"""Word, PowerPoint and Excel files, converted to Markdown on this machine by anydoc."""

import io
import re
import zipfile
from dataclasses import replace
from typing import Literal
from xml.etree import ElementTree

import anydoc

from ragcache.knowledge.records import Section
from ragcache_ingest.readers.base import Reading, UnreadableFileError, tidy
from ragcache_ingest.readers.markdown import by_heading

MAX_UNPACKED_BYTES = 256 * 2**20

_ESCAPE = re.compile(r"\\([!-/:-@\[-`{-~])|&(amp);")
_WORKBOOK_PART = "xl/workbook.xml"


def read_docx(data: bytes) -> Reading:
    return _read(data, "docx")


def read_pptx(data: bytes) -> Reading:
    return _read(data, "pptx")


def read_xlsx(data: bytes) -> Reading:
    reading = _read(data, "xlsx")
    sheets = [Section(section.start, {"sheet": section.metadata["heading"]}) for section in reading.sections]
    return replace(reading, sections=sheets or [Section(0, {"sheet": name}) for name in _visible_sheets(data)[:1]])


def _read(data: bytes, kind: Literal["docx", "pptx", "xlsx"]) -> Reading:
    if zipfile.is_zipfile(io.BytesIO(data)):  # an encrypted file is not one
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UnreadableFileError(f"It unpacks to over the limit of {MAX_UNPACKED_BYTES >> 20} MiB: split it.")
    try:
        markdown = anydoc.to_markdown_bytes(data, kind, ocr="reject")
    except anydoc.EncryptedError:
        raise UnreadableFileError("It is encrypted: save a copy without the password.") from None
    except anydoc.ResourceLimitError as error:
        raise UnreadableFileError(f"It is too large, over the converter's limit {error.limit}: split it.") from None
    return by_heading(tidy(markdown), _unescape)


def _unescape(markdown: str) -> str:
    return _ESCAPE.sub(lambda match: match[1] or "&", markdown)


def _visible_sheets(data: bytes) -> list[str]:
    """anydoc gives no heading to a workbook's only sheet."""
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return []
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if _WORKBOOK_PART not in archive.namelist():
            return []
        sheets = ElementTree.fromstring(archive.read(_WORKBOOK_PART)).iterfind("{*}sheets/{*}sheet")
    return [sheet.get("name", "")[:100] for sheet in sheets if sheet.get("state", "visible") == "visible"]
