"""One pass over a collection that others write to. Qdrant has no change feed, so it scrolls and compares."""

import time

from ragcache.knowledge.binding import Binding
from ragcache.knowledge.folder import Folder
from ragcache.knowledge.keeper import Keeper
from ragcache.knowledge.owners import Owners
from ragcache.knowledge.records import Changes, Followed, Progress


def follow(
    folder: Folder,
    binding: Binding,
    owners: Owners,
    keeper: Keeper,
    *,
    grace: float,
    precompute: str,
    progress: Progress | None,
) -> Followed:
    """Drop the KV that has been orphaned for `grace` seconds, then compute what is new.

    A scroll that fails raises before anything is dropped.
    """
    held = binding.held()  # read first: KV that arrives during the scroll is no orphan
    known = held.keys() | keeper.recognised()
    live: dict[str, None] = {}
    chunks = 0
    for span, chunk in owners.scan():
        chunks += 1
        if span:
            live[span] = None
            keeper.admit([chunk.text])

    keeper.begin()
    orphans = {span for span in known if span not in live and span not in owners.loose}
    due = _due(folder, orphans, grace)
    keeper.release(due)

    changes = Changes()
    if cold := dict.fromkeys(keeper.cold(live) if precompute != "lazy" else (), True):
        # A second scroll, so that the texts are never all in memory at once.
        texts = (chunk.text for span, chunk in owners.scan() if cold.pop(span, False))
        keeper.warm(texts, len(cold), changes, within_budget=precompute == "budget", progress=progress)
    return Followed(
        chunks=chunks,
        computed_chunks=changes.computed_chunks,
        computed_tokens=changes.computed_tokens,
        dropped=len(due & held.keys()),
        in_grace=len((orphans - due) & held.keys()),
    )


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
