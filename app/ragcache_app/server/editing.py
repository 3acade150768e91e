"""A stored document with new text, keeping what the edit did not touch."""

from dataclasses import replace

from ragcache.knowledge.headings import heading_sections
from ragcache.knowledge.records import Document, Section
from ragcache.sequences import shared_length


def edited(stored: Document, text: str) -> Document:
    """It keeps its origin but no longer matches its file, so the next sync of that folder restores it."""
    if text == stored.text:
        return stored
    by_headings = stored.sections == heading_sections(stored.text)
    return replace(stored, text=text, sections=None if by_headings else _moved(stored, text), fingerprint="")


def _moved(stored: Document, text: str) -> list[Section]:
    """Pages and sheets move with their text. Where an edit spans several, it gets no label rather than a wrong one."""
    old, sections = stored.text, stored.sections or []
    start = shared_length(old, text)
    end = len(old) - shared_length(reversed(old[start:]), reversed(text[start:]))
    before = [one for one in sections if one.start <= start]
    after = [
        replace(one, start=one.start + len(text) - len(old)) for one in sections[len(before) :] if one.start >= end
    ]
    return [*before, *([Section(start)] if len(before) + len(after) < len(sections) else []), *after]
