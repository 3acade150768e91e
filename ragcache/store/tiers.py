"""The store: device memory, host memory and disk. A failing tier costs time, never an answer."""

from __future__ import annotations

import logging
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ragcache.store.disk import DiskTier
from ragcache.store.entry import DamagedEntryError, Entry, Source
from ragcache.store.keys import Key
from ragcache.store.memory import MemoryTier

if TYPE_CHECKING:
    import torch

    from ragcache.store.device import DeviceTier
    from ragcache.store.format import Read

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoreSettings:
    """docs/configuration.md describes them."""

    memory_budget: int
    disk_budget: int
    kv_codec: Literal["native", "int8"] = "native"
    shared_store: str | None = None
    shared_budget: int = 2**40
    shared_timeout: float | None = None
    rank: int = 0
    """Of the tensor-parallel ranks that share a folder, only the first writes entries."""


def open_store(folder: Path, settings: StoreSettings) -> Store:
    if not settings.shared_store:
        return Store(folder, settings)
    from ragcache.store.shared import SharedStore

    return SharedStore(folder, settings)


class Store:
    """Thread-safe. Listing and erasing do not import torch."""

    def __init__(self, folder: Path, settings: StoreSettings) -> None:
        self.settings = settings
        self.disk = DiskTier(folder, settings.disk_budget)
        self.seconds_per_token = 0.0
        """What a prefill takes, and so how long a remote tier is worth waiting for."""
        self._memory = MemoryTier(settings.memory_budget)
        self._device: DeviceTier | None = None
        self._lock = threading.Lock()
        self._loader = ThreadPoolExecutor(1, "ragcache-load")
        self._lookups: Counter[str] = Counter(memory=0, disk=0, miss=0)
        self._epochs: Counter[str | None] = Counter()
        self.on_erasure: Callable[[], None] = lambda: None
        """Another worker's erasure calls it on a thread of the store's."""

    def attach(self, device: torch.device, budget: int) -> None:
        """Adds a tier on a GPU, into which entries are copied when they are used."""
        from ragcache.store.device import DeviceTier

        self._device, self._lookups["device"] = DeviceTier(budget, device), 0

    def __contains__(self, key: Key) -> bool:
        """Whether a tier of this worker's own has it."""
        return self.in_memory(key) or self.disk.path(key) is not None

    def in_memory(self, key: Key) -> bool:
        return any(key in tier.entries for tier in self._in_memory.values())

    def lacking(self, keys: Sequence[Key]) -> list[Key]:
        return [key for key in keys if key not in self]

    def epoch(self, tenant: str) -> int:
        """Changes with each erasure for the tenant, after which its exact prefixes must not be used."""
        return self._epochs[tenant] + self._epochs[None]

    def put(self, key: Key, entry: Entry) -> None:
        from ragcache.store.format import from_bytes, serialise

        int8 = self.settings.kv_codec == "int8"
        data = serialise(key, entry, int8=int8) if int8 or self.settings.rank == 0 else b""
        if int8:  # so that an answer does not depend on the tier
            entry = self._entry_file(key, from_bytes(data)).whole()
        self._keep(key, self._device.staged(entry) if self._device else entry, data)

    def open(self, keys: Sequence[Key], tokens: int = 0, first_layers: Sequence[int] = ()) -> dict[Key, Source]:
        """The entries that exist. They go on loading, `first_layers` first. `tokens` is about how many they hold."""
        located = {key: self._find(key) for key in dict.fromkeys(keys)}
        if found := {key: source for key, (_, source) in located.items() if source}:
            self._loader.submit(self._load, found, first_layers)
        absent = [key for key in located if key not in found]
        remote = self._find_elsewhere(absent, tokens * len(absent) // len(located)) if absent else {}
        self._lookups.update("shared" if key in remote else tier for key, (tier, _) in located.items())
        return found | remote

    def load(self, keys: Sequence[Key], tokens: int = 0) -> dict[Key, Entry]:
        """The entries that exist and are sound, whole and in memory."""
        loaded = {}
        for key, source in self.open(keys, tokens).items():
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

    def drop(self, tenant: str | None, spans: Collection[str]) -> None:
        """Erases spans from every tier; for no tenant, everything. Raises if the disk refuses."""
        wanted = set(spans)
        try:
            self._delete([key for key in self._own_sizes(tenant) if not tenant or key.span in wanted])
        finally:
            self._epochs[tenant] += 1
            self.on_erasure()

    def pin(self, tenant: str, spans: Collection[str], until: float) -> None:
        """Keeps the spans' entries in the last tier until then, whatever else wants the room."""
        wanted = set(spans)
        self.disk.pin([key for key in self.disk.sizes(tenant) if key.span in wanted], until)

    def room(self) -> int:
        """Bytes that the last tier can take without evicting."""
        return self.disk.room()

    def sync(self) -> None:
        """Returns once other workers can see what this one has stored, and it has seen what they erased."""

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
        return self._own_sizes(tenant)

    def _own_sizes(self, tenant: str | None) -> dict[Key, int]:
        with self._lock:
            entries = [pair for tier in self._in_memory.values() for pair in tier.entries.items()]
        return {key: entry.nbytes for key, entry in entries if tenant in (None, key.tenant)} | self.disk.sizes(tenant)

    def _keep(self, key: Key, entry: Entry, data: bytes | bytearray) -> None:
        with self._lock:
            self._memory.put(key, entry)
        if self.settings.rank == 0:
            with _tolerating("KV was not saved to disk"):
                self.disk.put(key, data)

    def _file(self, key: Key) -> bytes | None:
        from ragcache.store.format import serialise

        with suppress(FileNotFoundError):
            if path := self.disk.path(key):
                return path.read_bytes()
        entry = self._memory.entries.get(key)
        return serialise(key, entry, int8=self.settings.kv_codec == "int8") if entry else None

    def _delete(self, keys: list[Key]) -> None:
        # Slowest first: a load that is under way keeps its entry only if a slower tier still has it.
        try:
            self.disk.delete(keys)
        finally:
            with self._lock:
                for tier, key in product(self._in_memory.values(), keys):
                    tier.delete(key)

    def _find(self, key: Key) -> tuple[str, Source | None]:
        from ragcache.store.format import FromFile

        with self._lock:
            for name, tier in self._in_memory.items():
                if entry := tier.get(key):
                    return name, entry
        with self._discarding_damage(key):
            if (path := self.disk.path(key)) is not None:
                return "disk", self._entry_file(key, FromFile(path))
        return "miss", None

    def _find_elsewhere(self, keys: list[Key], tokens: int) -> dict[Key, Source]:
        return {}

    def _entry_file(self, key: Key, read: Read) -> Source:
        from ragcache.store.format import EntryFile

        return EntryFile(key, read, pinned=bool(self._device and self._device.pinned))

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
