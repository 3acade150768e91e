"""Carries erasures to every worker, through numbered tombstones in the shared store."""

import json
import threading
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from ragcache.store.bucket import Bucket
from ragcache.store.keys import checked_id, digest

Erase = Callable[[str | None, Collection[str]], None]
"""Erases a tenant's spans; for None, everything."""


class Erasures:
    """Thread-safe. `folder` keeps what has been replayed, and the erasures that have yet to reach the store.

    Replaying a tombstone twice or late can only drop a copy that the shared tier still has.
    """

    def __init__(self, bucket: Bucket, folder: Path, rank: int, erase_here: Erase, erase_there: Erase) -> None:
        self._bucket, self._erase_here, self._erase_there = bucket, erase_here, erase_there
        self._folder = folder / digest(bucket.url, rank)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self._replayed: int | None = None

    @property
    def has_replayed(self) -> bool:
        """Whether this worker has ever reached the store."""
        return (self._folder / "replayed").exists()

    def announce(self, tenant: str, spans: Collection[str]) -> None:
        """Keeps an erasure, also across a restart, until an `exchange` has delivered it."""
        record = {"tenant": tenant, "spans": list(spans), "check": digest(tenant, list(spans))}
        self._write(f"{uuid.uuid4().hex}.erasure", json.dumps(record))

    def exchange(self) -> None:
        """Replays other workers' erasures, and delivers this one's."""
        with self._lock:
            number = self._replay()
            for path in list(self._folder.glob("*.erasure")):
                tombstone = path.read_bytes()
                # The tombstone goes first. A worker that uploads after the deletion then finds it, and takes that back.
                while not self._bucket.create(_name(number + 1), tombstone):
                    if number == (number := self._replay()):
                        raise OSError(f"{self._bucket.url} refuses a tombstone that it does not hold")
                number = self._advance(number + 1)
                self._erase_there(*_parse(tombstone))
                path.unlink()

    def _replay(self) -> int:
        number = self._starting_point() if self._replayed is None else self._replayed
        while (tombstone := self._bucket.get(_name(number + 1))) is not None:
            self._erase_here(*_parse(tombstone))
            number = self._advance(number + 1)
        return number

    def _starting_point(self) -> int:
        last, saved = len(self._bucket.list("erased")), self._folder / "replayed"
        if not saved.exists() and not any(self._folder.parent.glob("*.safetensors")):
            return self._advance(last)  # a new worker has nothing to erase
        number = int(saved.read_text() or 0) if saved.exists() else 0
        return self._advance(number if number <= last else 0)  # or else the store has been emptied

    def _advance(self, number: int) -> int:
        self._write("replayed", str(number))
        self._replayed = number
        return number

    def _write(self, name: str, text: str) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.new"
        draft.write_text(text)
        draft.replace(self._folder / name)


def _name(number: int) -> str:
    return f"erased/{number:012}"


def _parse(tombstone: bytes) -> tuple[str | None, list[str]]:
    """A damaged one might have named anything."""
    try:
        record = json.loads(tombstone)
        if record["check"] == digest(record["tenant"], record["spans"]):
            return checked_id(record["tenant"]), list(map(checked_id, record["spans"]))
    except (KeyError, TypeError, ValueError):
        pass
    return None, []
