"""The memory tier."""

import time

from ragcache.store.entry import Entry
from ragcache.store.keys import Key
from ragcache.store.rank import MEMORY_HORIZON, combined


class MemoryTier:
    """Entries within a byte budget. The caller locks."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.nbytes = 0
        self.evictions = 0
        self.entries: dict[Key, Entry] = {}
        self._ranks: dict[Key, float] = {}

    def get(self, key: Key) -> Entry | None:
        if key in self.entries:
            self._ranks[key] = combined(self._ranks[key], time.monotonic(), MEMORY_HORIZON)
        return self.entries.get(key)

    def put(self, key: Key, entry: Entry) -> None:
        self.delete(key)
        if entry.nbytes > self.budget:
            return
        while self.nbytes + entry.nbytes > self.budget:
            self.delete(min(self._ranks.items(), key=lambda ranked: ranked[1])[0])
            self.evictions += 1
        self.entries[key], self._ranks[key] = entry, time.monotonic()
        self.nbytes += entry.nbytes

    def delete(self, key: Key) -> None:
        if (entry := self.entries.pop(key, None)) is not None:
            self.nbytes -= entry.nbytes
            del self._ranks[key]
