"""Markdown, whether it was written as such or converted from another format."""

from collections.abc import Callable, Iterator

from ragcache.knowledge.headings import heading_sections
from ragcache.knowledge.records import Section
from ragcache_ingest.readers.base import Reading, decode, join
from ragcache_ingest.readers.tables import flatten_tables


def read(data: bytes) -> Reading:
    return by_heading(decode(data))


def by_heading(markdown: str, unescape: Callable[[str], str] = str) -> Reading:
    """Headings are found first, while a "#" that is only text is still escaped or inside its table."""
    sections = [Section(0), *heading_sections(markdown)]
    ends = [*(section.start for section in sections[1:]), len(markdown)]
    found: list[Section] = []

    def parts() -> Iterator[str]:
        length = 0
        for section, end in zip(sections, ends, strict=True):
            if section.metadata:
                found.append(Section(length, {"heading": unescape(section.metadata["heading"])}))
            yield (part := unescape(flatten_tables(markdown[section.start : end])))
            length += len(part)

    return Reading(join(parts(), ""), found)
