"""What every reader shares."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import chardet

from ragcache.errors import InputError
from ragcache.knowledge.records import Section
from ragcache.knowledge.validation import MAX_TEXT_BYTES, clean_text

_NEVER_MEANT = ("hz", "utf-7")  # written in plain ASCII, so source code can pass for them
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}m")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f\xad\u200b\ufeff\ufffe\uffff]")


class UnreadableFileError(InputError):
    """A file gives no document. The message says why, and does not name the file."""


@dataclass(frozen=True)
class Reading:
    """What a reader makes of a file's bytes."""

    text: str
    sections: list[Section] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)


def decode(data: bytes) -> str:
    found = chardet.detect(data, max_bytes=len(data) or 1, prefer_superset=True, exclude_encodings=_NEVER_MEANT)
    if (encoding := found["encoding"]) is None:
        raise UnreadableFileError("It holds binary data, not text: give it the right extension, or exclude it.")
    _refuse_damaged_utf8(data)
    return tidy(data.decode(encoding))


def _refuse_damaged_utf8(data: bytes) -> None:
    """One stray byte makes UTF-8 pass for another encoding, in which all its other accents would come out wrong."""
    intact = data.decode(errors="ignore").encode()
    stray, multibyte = len(data) - len(intact), len(intact) - len(intact.decode("ascii", "ignore"))
    if 0 < 2 * stray <= multibyte:
        raise UnreadableFileError("It is UTF-8 with invalid bytes, as if cut off or of mixed encodings: save it again.")


def tidy(text: str) -> str:
    """One spelling for line ends and accents, without colour codes, control characters and invisible breaks."""
    text = _CONTROL.sub("", _COLOUR.sub("", clean_text(text))).replace("\r\n", "\n").replace("\r", "\n")
    if " \n" in text:
        text = "\n".join(line.rstrip(" ") for line in text.split("\n"))
    return unicodedata.normalize("NFC", text)


def join(parts: Iterable[str], separator: str = "\n\n") -> str:
    """Join parts as they are made, and give up as soon as the text is too long for a document."""
    kept, size = [], 0
    for part in parts:
        size += len(part) + len(separator)
        if size > MAX_TEXT_BYTES:
            raise too_much_text()
        kept.append(part)
    return separator.join(kept)


def too_much_text() -> UnreadableFileError:
    return UnreadableFileError(f"Its text is over the limit of {MAX_TEXT_BYTES >> 20} MiB: split the file.")
