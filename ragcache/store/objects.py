"""The entries in the shared store: their names, their byte budget and their pins."""

import json
import math
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from ragcache.store.bucket import Bucket, Listed
from ragcache.store.keys import Key
from ragcache.store.rank import DISK_HORIZON, combined

LISTED_ABOVE = 64
"""To find more spans than this, the whole tenant is listed."""
SLACK = 0.05
"""Eviction frees this much more of the budget than it must, so that the next write need not list everything again."""

_ENTRY = re.compile("kv" + "/([0-9a-f]{32})" * 3)


class Objects:
    """Every method raises OSError when the store fails. The budget is for all workers and tenants together."""

    def __init__(self, bucket: Bucket, budget: int) -> None:
        self._bucket, self.budget = bucket, budget
        self.evictions = 0
        self.nbytes: int | None = None
        """As of the last `survey`, with this worker's own changes since."""

    def put(self, key: Key, data: bytes) -> None:
        if len(data) > self.budget:
            return
        if self.nbytes is None or self.nbytes + len(data) > self.budget:
            self.survey(len(data))
        if (self.nbytes or 0) + len(data) <= self.budget:  # pinned entries may have left no room
            self._bucket.put(path(key), data)
            self.nbytes = (self.nbytes or 0) + len(data)

    def of(self, tenant: str) -> dict[Key, Listed]:
        return self._entries(f"kv/{tenant}")

    def erase(self, tenant: str | None, spans: Collection[str]) -> None:
        if tenant is None:
            return
        folders = [f"kv/{tenant}"] if len(spans) > LISTED_ABOVE else [f"kv/{tenant}/{span}" for span in spans]
        wanted = set(spans)
        for folder in folders:
            self.delete({key: listed for key, listed in self._entries(folder).items() if key.span in wanted})
        self.pin(tenant, wanted, 0)

    def delete(self, entries: Mapping[Key, Listed]) -> None:
        self._bucket.delete([path(key) for key in entries])
        if self.nbytes is not None:
            self.nbytes = max(0, self.nbytes - sum(listed.size for listed in entries.values()))

    def pin(self, tenant: str, spans: Collection[str], until: float) -> None:
        """A pin's end is in its name, so that one listing reads them all."""
        self._bucket.delete([name for name in self._bucket.list(f"pins/{tenant}") if name.split("/")[2] in spans])
        for span in spans if until else ():
            self._bucket.put(f"pins/{tenant}/{span}/{math.ceil(until)}", b"")

    def publish_uses(self, worker: str, ranks: Mapping[str, float]) -> None:
        self._bucket.put(f"uses/{worker}", json.dumps(ranks).encode())

    def survey(self, needed: int = 0) -> int:
        """Counts the bytes, and evicts until `needed` more fit."""
        entries = self._entries("kv")
        self.nbytes = total = sum(listed.size for listed in entries.values())
        if total + needed > self.budget:
            ranks, pinned, leaving = self._ranks(entries), self._pinned(), {}
            for key in sorted(entries, key=lambda key: ranks[str(key)]):
                if total + needed > self.budget * (1 - SLACK) and (key.tenant, key.span) not in pinned:
                    leaving[key] = entries[key]
                    total -= entries[key].size
            self.delete(leaving)
            self.evictions += len(leaving)
        return total

    def _entries(self, folder: str) -> dict[Key, Listed]:
        named = ((_ENTRY.fullmatch(name), listed) for name, listed in self._bucket.list(folder).items())
        return {Key(*name.groups()): listed for name, listed in named if name}

    def _pinned(self) -> set[tuple[str, str]]:
        pins = [name.split("/") for name in self._bucket.list("pins")]
        return {(pin[1], pin[2]) for pin in pins if pin[-1].isdecimal() and int(pin[-1]) > time.time()}

    def _ranks(self, entries: Mapping[Key, Listed]) -> dict[str, float]:
        ranks = {str(key): listed.written for key, listed in entries.items()}
        for worker in self._bucket.list("uses"):
            with suppress(AttributeError, TypeError, ValueError):  # damaged
                for name, rank in json.loads(self._bucket.get(worker) or "{}").items():
                    if name in ranks:
                        ranks[name] = combined(ranks[name], rank, DISK_HORIZON)
        return ranks


def path(key: Key) -> str:
    return f"kv/{key}"
