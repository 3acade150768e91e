"""Plain text, source code and reStructuredText."""

import re
from collections.abc import Iterator

from ragcache.knowledge.headings import Heading, sections_at
from ragcache_ingest.readers.base import Reading, decode

_RST_HEADING = re.compile(
    r"^(?:(?P<over>[=\-~^\"'`#*+_:.]{3,})[ \t]*\n[ \t]*)?(?P<title>\S[^\n]*)\n"
    r"(?P<under>(?P<mark>[=\-~^\"'`#*+_:.])(?P=mark){2,}+)[ \t]*$",
    re.MULTILINE,
)


def read_plain(data: bytes) -> Reading:
    return Reading(decode(data))


def read_rst(data: bytes) -> Reading:
    text = decode(data)
    return Reading(text, sections_at(text, _rst_headings(text)))


def _rst_headings(text: str) -> Iterator[Heading]:
    for match in _RST_HEADING.finditer(text):
        title = match["title"].strip()
        if len(match["under"]) >= min(len(title), 4) and any(character.isalnum() for character in title):
            yield Heading(match.start(), match.end(), title)
