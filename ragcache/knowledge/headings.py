"""Sections from a text's headings."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ragcache.knowledge.records import Section

MAX_HEADING_CHARS = 200

_FENCE = re.compile(r"^ {0,3}(`{3,}+(?![^\n]*`)|~{3,})[^\n]*\n?", re.MULTILINE)
_HEADING = re.compile(r"^(?:#{1,6}[ \t](?P<title>[^\n]*)|(?:={3,}|-{3,})[ \t\r]*$)", re.MULTILINE)


class Heading(NamedTuple):
    start: int
    end: int
    title: str


def sections_at(text: str, headings: Iterable[Heading]) -> list[Section]:
    """One section for each heading. A heading with no text under it opens the next one's section."""
    sections: list[Section] = []
    previous_end = 0
    for start, end, title in headings:
        if sections and not text[previous_end:start].strip():
            start = sections.pop().start
        sections.append(Section(start, {"heading": title[:MAX_HEADING_CHARS]}))
        previous_end = end
    return sections


def heading_sections(text: str) -> list[Section]:
    """The sections of a Markdown text."""
    return sections_at(text, _markdown_headings(text))


def outside_fences(markdown: str) -> Iterator[tuple[str, bool]]:
    """The whole text in parts, each with whether it is prose and not fenced code."""
    start, opening = 0, ""
    for fence in _FENCE.finditer(markdown) if "```" in markdown or "~~~" in markdown else ():
        if not opening:
            yield markdown[start : fence.start()], True
            start, opening = fence.start(), fence[1]
        elif fence[1].startswith(opening):
            yield markdown[start : fence.end()], False
            start, opening = fence.end(), ""
    yield markdown[start:], not opening


def _markdown_headings(markdown: str) -> Iterator[Heading]:
    offset = 0
    for part, prose in outside_fences(markdown):
        for match in _HEADING.finditer(part) if prose else ():
            start, title = _underlined(part, match.start()) if match["title"] is None else _hashed(match)
            if title:
                yield Heading(offset + start, offset + match.end(), title)
        offset += len(part)


def _hashed(match: re.Match[str]) -> tuple[int, str]:
    title = match["title"].strip()
    bare = title.rstrip("#")
    return match.start(), bare.rstrip() if bare.endswith(" ") else title


def _underlined(text: str, underline: int) -> tuple[int, str]:
    """The line above is a title if it stands alone, which the last line of front matter does not."""
    start = text.rfind("\n", 0, max(underline - 1, 0)) + 1
    title = text[start:underline].strip()
    alone = not start or text[max(start - 3, 0) : start].replace("\r", "")[-2:] in ("\n", "\n\n")
    return start, title if alone and not title.startswith(("#", "-", "=")) else ""
