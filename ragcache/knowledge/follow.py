"""Follows a collection that others write to. Qdrant has no change feed, so each pass scrolls and compares."""

import time

from ragcache.knowledge.binding import Binding
from ragcache.knowledge.folder import Folder
from ragcache.knowledge.keeper import Keeper
from ragcache.knowledge.owners import Owners
from ragcache.knowledge.records import Changes, Followed, Progress


class Follower:
    def __init__(self, folder: Folder, binding: Binding, owners: Owners, keeper: Keeper, precompute: str) -> None:
        self._folder = folder
        self._binding = binding
        self._owners = owners
        self._keeper = keeper
        self._precompute = precompute
        self._seen: set[str] = set()

    def catch_up(self, grace: float, progress: Progress | None) -> Followed:
        """Drop the KV that has been orphaned for `grace` seconds, then compute what is new.

        A scroll that fails raises before anything is dropped.
        """
        held = self._binding.held()  # read first: KV that arrives during the scroll is no orphan
        known = held.keys() | self._keeper.recognised()
        live: set[str] = set()
        chunks = 0
        for span, chunk in self._owners.scan():
            chunks += 1
            if span:
                live.add(span)
                self._keeper.admit([chunk.text])

        self._keeper.begin()
        orphans = {span for span in known if span not in live and span not in self._owners.loose}
        due = _due(self._folder, orphans, grace)
        self._keeper.release(due)
        changes = self._warm(live, progress)
        self._seen = live
        return Followed(
            chunks=chunks,
            computed_chunks=changes.computed_chunks,
            computed_tokens=changes.computed_tokens,
            dropped=len(due & held.keys()),
            in_grace=len((orphans - due) & held.keys()),
        )

    def _warm(self, live: set[str], progress: Progress | None) -> Changes:
        changes, everything = Changes(), self._precompute == "all"
        # What `all` had to evict is not computed again at every pass.
        wanted = () if self._precompute == "lazy" else live - self._seen if everything else live
        if cold := dict.fromkeys(self._keeper.cold(wanted), True):
            # A second scroll, so that the texts are never all in memory at once.
            texts = (chunk.text for span, chunk in self._owners.scan() if cold.pop(span, False))
            self._keeper.warm(texts, len(cold), changes, forced=len(cold) if everything else 0, progress=progress)
        return changes


def _due(folder: Folder, orphans: set[str], grace: float) -> set[str]:
    """Note when each orphan was first seen, forget those that came back, and return those whose time is up."""
    now = time.time()
    with folder.state() as state:
        since: dict[str, float] = dict(state.execute("SELECT span, since FROM orphans"))
        due = {span for span in orphans if now - since.get(span, now) >= grace}
        waiting = orphans - due
        state.executemany("DELETE FROM orphans WHERE span = ?", [(span,) for span in since.keys() - waiting])
        state.executemany("INSERT INTO orphans VALUES (?, ?)", [(span, now) for span in waiting - since.keys()])
    return due
