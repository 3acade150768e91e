"""The store: device memory, host memory and disk. A failing tier costs time, never an answer."""

from __future__ import annotations

import logging
import sqlite3
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from ragcache.store.disk import DiskTier
from ragcache.store.entry import DamagedEntryError, Entry, Source
from ragcache.store.keys import Key
from ragcache.store.memory import MemoryTier

if TYPE_CHECKING:
    import torch

    from ragcache.store.device import DeviceTier

logger = logging.getLogger(__name__)


class Store:
    """Thread-safe. Listing and erasing do not import torch."""

    def __init__(self, folder: Path, memory_budget: int, disk_budget: int) -> None:
        self.disk = DiskTier(folder, disk_budget)
        self._memory = MemoryTier(memory_budget)
        self._device: DeviceTier | None = None
        self._lock = threading.Lock()
        self._loader = ThreadPoolExecutor(1, "ragcache-load")
        self._lookups: Counter[str] = Counter(memory=0, disk=0, miss=0)

    def attach(self, device: torch.device, budget: int) -> None:
        """Adds a tier on a GPU, into which entries are copied when they are used."""
        from ragcache.store.device import DeviceTier

        self._device, self._lookups["device"] = DeviceTier(budget, device), 0

    def __contains__(self, key: Key) -> bool:
        return any(key in tier.entries for tier in self._in_memory.values()) or self.disk.path(key) is not None

    def put(self, key: Key, entry: Entry, *, to_disk: bool = True) -> None:
        from ragcache.store.format import serialise

        staged = self._device.staged(entry) if self._device else entry
        with self._lock:
            self._memory.put(key, staged)
        if to_disk:
            with _tolerating("KV was not saved to disk"):
                self.disk.put(key, serialise(key, entry))

    def open(self, keys: Sequence[Key], first_layers: Sequence[int] = ()) -> dict[Key, Source]:
        """The entries that exist. Those on disk go on loading in the background, `first_layers` first."""
        found: dict[Key, Source] = {}
        for key in dict.fromkeys(keys):
            tier, source = self._find(key)
            self._lookups[tier] += 1
            if source:
                found[key] = source
        if found:
            self._loader.submit(self._load, dict(found), first_layers)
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
        """Erases spans from every tier. Raises if the disk refuses."""
        wanted = set(spans)
        self._delete([key for key in self._sizes(tenant) if key.span in wanted])

    def figures(self) -> dict[str, dict[str, int]]:
        """Figures by tier, for all tenants. Lookups and evictions count from when the store was opened."""
        tiers: dict[str, MemoryTier | DiskTier] = {**self._in_memory, "disk": self.disk}
        return {
            "lookups": dict(self._lookups),
            "bytes": {name: tier.nbytes for name, tier in tiers.items()},
            "evictions": {name: tier.evictions for name, tier in tiers.items()},
        }

    def settle(self) -> None:
        """Waits for the loads that have been started."""
        self._loader.submit(lambda: None).result()

    def close(self) -> None:
        self._loader.shutdown()
        self._memory, self._device = MemoryTier(0), None
        self.disk.close()

    @property
    def _in_memory(self) -> dict[str, MemoryTier]:
        """Fastest first."""
        return {"device": self._device, "memory": self._memory} if self._device else {"memory": self._memory}

    def _sizes(self, tenant: str) -> dict[Key, int]:
        with self._lock:
            entries = [pair for tier in self._in_memory.values() for pair in tier.entries.items()]
        return {key: entry.nbytes for key, entry in entries if key.tenant == tenant} | self.disk.sizes(tenant)

    def _delete(self, keys: list[Key]) -> None:
        # Slowest first: a load that is under way keeps its entry only if a slower tier still has it.
        try:
            self.disk.delete(keys)
        finally:
            with self._lock:
                for tier, key in product(self._in_memory.values(), keys):
                    tier.delete(key)

    def _find(self, key: Key) -> tuple[str, Source | None]:
        from ragcache.store.format import EntryFile

        with self._lock:
            for name, tier in self._in_memory.items():
                if entry := tier.get(key):
                    return name, entry
        with self._discarding_damage(key):
            if (path := self.disk.path(key)) is not None:
                return "disk", EntryFile(key, path, pinned=bool(self._device and self._device.pinned))
        return "miss", None

    def _load(self, used: dict[Key, Source], first_layers: Sequence[int]) -> None:
        """Reads layer by layer across the entries, which is the order in which a forward pass wants them."""
        from ragcache.store.format import EntryFile

        files = [source for source in used.values() if isinstance(source, EntryFile)]
        for index, file in product((*first_layers, *range(max((file.depth for file in files), default=0))), files):
            with suppress(DamagedEntryError):
                file.layers(slice(index, index + 1))
        for key, source in used.items():
            with self._discarding_damage(key):
                self._promote(key, source)
        with _tolerating("The use of KV was not recorded"):
            self.disk.touch(used)

    def _promote(self, key: Key, source: Source) -> None:
        entry = source.whole()
        if not source.resident:
            with self._lock:
                if key in self:
                    self._memory.put(key, entry)
        if self._device and key not in self._device.entries and (copy := self._device.copy(entry)):
            with self._lock:
                if key in self:
                    self._device.put(key, copy)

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
