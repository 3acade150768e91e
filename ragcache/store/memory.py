"""The memory tier."""

from collections import OrderedDict

from ragcache.store.entry import Entry
from ragcache.store.keys import Key


class MemoryTier:
    """Entries within a byte budget; the least recently used leave first. The caller locks."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.nbytes = 0
        self.evictions = 0
        self.entries: OrderedDict[Key, Entry] = OrderedDict()

    def get(self, key: Key) -> Entry | None:
        if key in self.entries:
            self.entries.move_to_end(key)
        return self.entries.get(key)

    def put(self, key: Key, entry: Entry) -> None:
        self.delete(key)
        if entry.nbytes > self.budget:
            return
        while self.nbytes + entry.nbytes > self.budget:
            self.delete(next(iter(self.entries)))
            self.evictions += 1
        self.entries[key] = entry
        self.nbytes += entry.nbytes

    def delete(self, key: Key) -> None:
        if (entry := self.entries.pop(key, None)) is not None:
            self.nbytes -= entry.nbytes
