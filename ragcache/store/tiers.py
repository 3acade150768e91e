"""The store: memory in front of disk. A failing tier costs time, never an answer."""

from __future__ import annotations

import logging
import sqlite3
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ragcache.store.disk import DiskTier
from ragcache.store.entry import DamagedEntryError, Entry, Source
from ragcache.store.keys import Key
from ragcache.store.memory import MemoryTier

if TYPE_CHECKING:
    from ragcache.store.format import EntryFile

logger = logging.getLogger(__name__)


class Store:
    """Thread-safe. Listing and erasing do not import torch."""

    def __init__(self, folder: Path, memory_budget: int, disk_budget: int) -> None:
        self.disk = DiskTier(folder, disk_budget)
        self._memory = MemoryTier(memory_budget)
        self._lock = threading.Lock()
        self._loader = ThreadPoolExecutor(1, "ragcache-load")
        self._lookups: Counter[str] = Counter(memory=0, disk=0, miss=0)

    def __contains__(self, key: Key) -> bool:
        return key in self._memory.entries or self.disk.path(key) is not None

    def put(self, key: Key, entry: Entry, *, to_disk: bool = True) -> None:
        from ragcache.store.format import serialise

        with self._lock:
            self._memory.put(key, entry)
        if to_disk:
            with _tolerating("KV was not saved to disk"):
                self.disk.put(key, serialise(key, entry))

    def open(self, keys: Sequence[Key], first_layers: Sequence[int] = ()) -> dict[Key, Source]:
        """The entries that exist. Those on disk go on loading in the background, `first_layers` first."""
        found: dict[Key, Source] = {}
        files = []
        for key in dict.fromkeys(keys):
            with self._lock:
                entry = self._memory.get(key)
            if entry is not None:
                found[key] = entry
            elif (file := self._open_file(key)) is not None:
                found[key] = file
                files.append(file)
            self._lookups["memory" if entry else "disk" if key in found else "miss"] += 1
        if found:
            self._loader.submit(self._load, files, first_layers, list(found))
        return found

    def load(self, keys: Sequence[Key]) -> dict[Key, Entry]:
        """The entries that exist and are sound, whole and in memory."""
        loaded = {}
        for key, source in self.open(keys).items():
            with suppress(DamagedEntryError):
                loaded[key] = source.whole()
        return loaded

    def discard(self, key: Key) -> None:
        """Removes an entry that turned out to be damaged."""
        with _tolerating("Damaged KV was not removed"):
            self._delete([key])

    def held(self, tenant: str) -> dict[str, int]:
        """Bytes stored for each of a tenant's spans."""
        spans: Counter[str] = Counter()
        for key, size in self._sizes(tenant).items():
            spans[key.span] += size
        return dict(spans)

    def drop(self, tenant: str, spans: Collection[str]) -> None:
        """Erases spans from both tiers. Raises if the disk refuses."""
        wanted = set(spans)
        self._delete([key for key in self._sizes(tenant) if key.span in wanted])

    def figures(self) -> dict[str, dict[str, int]]:
        """Figures by tier, for all tenants. Lookups and evictions count from when the store was opened."""
        return {
            "lookups": dict(self._lookups),
            "bytes": {"memory": self._memory.nbytes, "disk": self.disk.nbytes},
            "evictions": {"memory": self._memory.evictions, "disk": self.disk.evictions},
        }

    def settle(self) -> None:
        """Waits for the loads that have been started."""
        self._loader.submit(lambda: None).result()

    def close(self) -> None:
        self._loader.shutdown()
        self._memory = MemoryTier(0)
        self.disk.close()

    def _sizes(self, tenant: str) -> dict[Key, int]:
        with self._lock:
            in_memory = {key: entry.nbytes for key, entry in self._memory.entries.items() if key.tenant == tenant}
        return in_memory | self.disk.sizes(tenant)

    def _delete(self, keys: list[Key]) -> None:
        # Disk first: a load that is under way keeps its entry only if the disk still has it.
        try:
            self.disk.delete(keys)
        finally:
            with self._lock:
                for key in keys:
                    self._memory.delete(key)

    def _open_file(self, key: Key) -> EntryFile | None:
        from ragcache.store.format import EntryFile

        with self._discarding_damage(key):
            if (path := self.disk.path(key)) is not None:
                return EntryFile(key, path)
        return None

    def _load(self, files: list[EntryFile], first_layers: Sequence[int], used: list[Key]) -> None:
        """Reads layer by layer across the entries, which is the order in which a forward pass wants them."""
        for index in (*first_layers, *range(max((file.layers for file in files), default=0))):
            for file in files:
                with suppress(DamagedEntryError):
                    file.layer(index)
        for file in files:
            with self._discarding_damage(file.key):
                entry = file.whole()
                with self._lock:
                    if self.disk.path(file.key) is not None:
                        self._memory.put(file.key, entry)
        with _tolerating("The use of KV was not recorded"):
            self.disk.touch(used)

    @contextmanager
    def _discarding_damage(self, key: Key) -> Iterator[None]:
        with _tolerating("KV was not read from disk"):
            try:
                yield
            except DamagedEntryError as error:
                logger.warning("Discarding damaged KV: %s", error)
                self.discard(key)


@contextmanager
def _tolerating(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        logger.warning("%s: %s", what, error)
