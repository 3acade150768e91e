"""Finds known texts inside a prompt, by content alone."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from ragcache.sequences import shared_length

MIN_SPAN_CHARS = 32
"""Shorter texts are never recognised: they save nothing, and would match by chance."""


class Match(NamedTuple):
    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Recogniser:
    """A thread-safe set of texts. Each is held stripped, since pipelines strip what they retrieve."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._lock = threading.Lock()
        self._by_opening: dict[str, list[str]] = {}  # sorted, so that texts which open alike are bisected
        self._longest = 0
        for text in sorted(text.strip() for text in texts):
            self.add(text)

    def add(self, text: str) -> None:
        text = text.strip()
        if len(text) < MIN_SPAN_CHARS:
            return
        with self._lock:
            texts = self._by_opening.setdefault(text[:MIN_SPAN_CHARS], [])
            at = bisect_left(texts, text)
            if texts[at : at + 1] != [text]:
                texts.insert(at, text)
            self._longest = max(self._longest, len(text))

    def remove(self, text: str) -> None:
        text = text.strip()
        with self._lock:
            texts = self._by_opening.get(text[:MIN_SPAN_CHARS], [])
            at = bisect_left(texts, text)
            if texts[at : at + 1] == [text]:
                del texts[at]
                if not texts:
                    del self._by_opening[text[:MIN_SPAN_CHARS]]

    def find(self, prompt: str) -> list[Match]:
        """Matches that do not overlap, leftmost first and then longest first."""
        matches = []
        at = 0
        with self._lock:
            while at <= len(prompt) - MIN_SPAN_CHARS:
                texts = self._by_opening.get(prompt[at : at + MIN_SPAN_CHARS])
                if texts and (text := _longest_prefix(texts, prompt[at : at + self._longest])):
                    matches.append(Match(at, text))
                    at += len(text)
                else:
                    at += 1
        return matches


def _longest_prefix(texts: list[str], rest: str) -> str | None:
    """The longest of the sorted `texts` with which `rest` begins."""
    while at := bisect_right(texts, rest):
        if rest.startswith(texts[at - 1]):
            return texts[at - 1]
        rest = rest[: shared_length(rest, texts[at - 1])]
    return None
