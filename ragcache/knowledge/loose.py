"""Loose spans: texts that have KV but belong to no document."""

import time
from collections.abc import Collection, Mapping

from ragcache.knowledge.folder import Folder


class LooseSpans:
    """Thread-safe. Kept in the folder's state database."""

    def __init__(self, folder: Folder, ttl: float) -> None:
        self._folder = folder
        self._ttl = ttl
        with folder.state() as state:
            self._spans: set[str] = {span for (span,) in state.execute("SELECT span FROM loose")}

    def __contains__(self, span: str) -> bool:
        return span in self._spans

    def texts(self) -> dict[str, str]:
        with self._folder.state() as state:
            return dict(state.execute("SELECT span, text FROM loose"))

    def add(self, texts: Mapping[str, str]) -> None:
        """Add texts, given by span id, or mark them as used now."""
        now = time.time()
        with self._folder.state() as state:
            state.executemany("REPLACE INTO loose VALUES (?, ?, ?)", [(*item, now) for item in texts.items()])
        self._spans.update(texts)

    def touch(self, spans: Collection[str]) -> None:
        now = time.time()
        with self._folder.state() as state:
            state.executemany("UPDATE loose SET used = ? WHERE span = ?", [(now, s) for s in spans if s in self])

    def expired(self) -> list[str]:
        with self._folder.state() as state:
            return [
                span for (span,) in state.execute("SELECT span FROM loose WHERE used < ?", [time.time() - self._ttl])
            ]

    def remove(self, spans: Collection[str]) -> None:
        with self._folder.state() as state:
            state.executemany("DELETE FROM loose WHERE span = ?", [(span,) for span in spans])
        self._spans.difference_update(spans)
