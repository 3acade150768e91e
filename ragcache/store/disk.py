"""The disk tier: one file per entry, indexed by diskcache."""

import errno
import io
import logging
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diskcache

from ragcache.store.keys import Key
from ragcache.store.rank import DISK_HORIZON, combined

logger = logging.getLogger(__name__)

RESERVE = 2**30
"""Bytes of the disk that KV never takes, whatever the budget."""
_ENTRY_FILES = "-".join(["[0-9a-f]" * 32] * 3) + ".safetensors"


class _Files(diskcache.Disk):  # type: ignore[misc]
    """Names each file after its key, and never unpickles: a stock `Disk` runs whatever a row holds."""

    def filename(self, key: Any = None, value: Any = None) -> tuple[str, str]:
        name = f"{key.replace('/', '-')}.safetensors"
        return name, str(Path(self._directory, name))

    def get(self, key: Any, raw: bool) -> Any:
        return key

    def fetch(self, mode: int, filename: str, value: Any, read: bool) -> Any:
        raise OSError("entries are read by path")


class DiskTier:
    """Entry files within a byte budget. In the index, `access_time` holds the rank and `tag` the end of a pin.

    Safe across threads and processes. Files change only inside a transaction, so one that the index lacks at the
    start of a transaction was left by a killed writer. Methods raise OSError or sqlite3.Error when the disk fails.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = folder
        self.budget = budget
        self.evictions = 0
        try:
            self._open()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise
            logger.warning("The index of %s is damaged, so its KV will be computed again.", folder)
            for file in folder.glob(f"{diskcache.core.DBNAME}*"):
                file.unlink(missing_ok=True)
            self._open()

    def path(self, key: Key) -> Path | None:
        return self._path(str(key)) if str(key) in self._cache else None

    def put(self, key: Key, data: bytes | bytearray) -> None:
        if len(data) > self.budget:
            return
        with self._transaction():
            self._delete([str(key)])
            while self.nbytes + len(data) > self.budget:
                unpinned = "SELECT key FROM Cache WHERE IFNULL(tag, 0) < ? ORDER BY access_time LIMIT 1"
                if not (leaving := self._names(unpinned, time.time())):
                    return
                self._delete(leaving)
                self.evictions += 1
            if self._free() < len(data):
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            try:
                self._cache.set(str(key), io.BytesIO(data), read=True)
            except BaseException:
                self._path(str(key)).unlink(missing_ok=True)
                raise

    def touch(self, keys: Iterable[Key]) -> None:
        with self._transaction():
            for name in map(str, keys):
                for (rank,) in self._cache._sql("SELECT access_time FROM Cache WHERE key = ?", (name,)).fetchall():
                    raised = combined(rank, time.time(), DISK_HORIZON)
                    self._cache._sql("UPDATE Cache SET access_time = ? WHERE key = ?", (raised, name))

    def pin(self, keys: Iterable[Key], until: float) -> None:
        with self._transaction():
            for key in keys:
                self._cache._sql("UPDATE Cache SET tag = ? WHERE key = ?", (until, str(key)))

    def ranks(self) -> dict[str, float]:
        return dict(self._cache._sql("SELECT key, access_time FROM Cache").fetchall())

    def delete(self, keys: Iterable[Key]) -> None:
        with self._transaction():
            self._delete(map(str, keys))

    def sizes(self, tenant: str | None) -> dict[Key, int]:
        rows = self._cache._sql("SELECT key, size FROM Cache WHERE key GLOB ?", (f"{tenant or '*'}/*",)).fetchall()
        return {Key(*name.split("/")): size for name, size in rows}

    @property
    def nbytes(self) -> int:
        return int(self._cache.reset("size"))

    def room(self) -> int:
        """Bytes that can be added without evicting."""
        return max(0, min(self.budget - self.nbytes, self._free()))

    def close(self) -> None:
        self._cache.close()

    def _open(self) -> None:
        # diskcache evicts ten entries at a time whatever their size, so eviction is done here, by bytes.
        self._cache = diskcache.Cache(str(self.folder), disk=_Files, eviction_policy="none", cull_limit=0)
        self._cache._sql("CREATE INDEX IF NOT EXISTS by_rank ON Cache (access_time)")
        self._sweep()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Waits a minute for another writer. With `retry`, diskcache would spin for ever on a read-only disk."""
        try:
            with self._cache.transact():
                yield
        except diskcache.Timeout:
            raise OSError("the index of stored KV is locked or cannot be written") from None

    def _free(self) -> int:
        return shutil.disk_usage(self.folder).free - RESERVE

    def _path(self, name: str) -> Path:
        return Path(self._cache.disk.filename(name)[1])

    def _names(self, query: str, *values: object) -> list[str]:
        return [name for (name,) in self._cache._sql(query, values).fetchall()]

    def _delete(self, names: Iterable[str]) -> None:
        # The file goes first, and not at the commit as in `Cache.delete`: its name may be written again before then.
        for name in names:
            self._path(name).unlink(missing_ok=True)
            self._cache._sql("DELETE FROM Cache WHERE key = ?", (name,))

    def _sweep(self) -> None:
        """Makes the files and the index agree."""
        with self._transaction():
            indexed = {self._path(name): name for name in self._names("SELECT key FROM Cache")}
            present = set(self.folder.glob(_ENTRY_FILES))
            for path in present - indexed.keys():
                path.unlink()
            self._delete(name for path, name in indexed.items() if path not in present)
