"""The store with a shared tier behind it: an object store that all workers read through and write to."""

import logging
import socket
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ragcache.store.bucket import Bucket
from ragcache.store.download import Download
from ragcache.store.entry import DamagedEntryError, Entry, Source
from ragcache.store.erasures import Erasures
from ragcache.store.keys import Key, digest
from ragcache.store.objects import Objects, path
from ragcache.store.tiers import Store, StoreSettings

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
SURVEY_SECONDS = 300.0
MIN_PATIENCE_SECONDS = 0.25
DOWNLOADS = 64


class SharedStore(Store):
    """Only `pin` raises when the shared tier fails. All else is done later, or costs a recomputation."""

    def __init__(self, folder: Path, settings: StoreSettings) -> None:
        self._bucket = Bucket(settings.shared_store or "")
        super().__init__(folder, settings)
        self._objects = Objects(self._bucket, settings.shared_budget)
        self._erasures = Erasures(self._bucket, folder, settings.rank, self._erase_here, self._objects.erase)
        self._bucket.must_exist = self._erasures.has_replayed
        self._downloader = ThreadPoolExecutor(DOWNLOADS, "ragcache-download")
        self._lookups["shared"] = 0
        self._syncing, self._adopting = threading.Lock(), threading.Lock()
        self._erased = 0
        self._waiting: dict[Key, None] = {}
        self._revoked: dict[Key, bool] = {}
        """For each upload under way, whether it has been erased since it began."""
        self._wake, self._closed, self._failing = threading.Event(), False, False
        self.sync()  # before anything is served
        self._thread = threading.Thread(target=self._run, name="ragcache-shared", daemon=True)
        self._thread.start()

    def lacking(self, keys: Sequence[Key]) -> list[Key]:
        self.sync()
        absent = super().lacking(keys)
        with self._tolerating():
            if not self._bucket.paused:
                found = self._downloader.map(self._bucket.__contains__, map(path, absent))
                return [key for key, there in zip(absent, found, strict=True) if not there]
        return absent

    def put(self, key: Key, entry: Entry) -> None:
        super().put(key, entry)
        if self.settings.rank == 0:
            self._waiting[key] = None
            self._wake.set()

    def drop(self, tenant: str | None, spans: Collection[str]) -> None:
        self._erase_here(tenant, spans)
        if tenant and self.settings.rank == 0:
            self._erasures.announce(tenant, spans)
            self.sync()

    def pin(self, tenant: str, spans: Collection[str], until: float) -> None:
        self._objects.pin(tenant, set(spans), until)

    def room(self) -> int:
        with self._tolerating():
            if not self._bucket.paused:
                return max(0, self._objects.budget - (self._objects.nbytes or self._objects.survey()))
        return super().room()

    def figures(self) -> dict[str, dict[str, int]]:
        figures = super().figures()
        figures["bytes"]["shared"], figures["evictions"]["shared"] = self._objects.nbytes or 0, self._objects.evictions
        return figures

    def sync(self, *, even_if_paused: bool = False) -> None:
        with self._syncing, self._tolerating():
            if self._bucket.paused and not even_if_paused:
                return
            self._erasures.exchange()
            for key in list(self._waiting):
                self._revoked.setdefault(key, False)
                if data := self._file(key):
                    self._objects.put(key, data)
                del self._waiting[key]
            if self._revoked:
                self._erasures.exchange()
                self._bucket.delete([path(key) for key, revoked in self._revoked.copy().items() if revoked])
                self._revoked = {}
            self._failing = False

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
        self._downloader.shutdown()
        self.settle()
        self.sync()
        self._publish_uses()
        super().close()

    def _find_elsewhere(self, keys: list[Key], tokens: int) -> dict[Key, Source]:
        """The wait for all their layers together is bounded by what prefilling the tokens would take."""
        if self._bucket.paused:
            return {}
        patience = self.settings.shared_timeout or max(MIN_PATIENCE_SECONDS, tokens * self.seconds_per_token)
        downloads = {key: Download(time.monotonic() + patience, self._bucket.pause) for key in keys}
        for key, download in downloads.items():
            self._downloader.submit(self._receive, key, download, self._erased)
        found: dict[Key, Source] = {}
        for key, download in downloads.items():
            with suppress(DamagedEntryError):
                found[key] = self._entry_file(key, download)
        return found

    def _receive(self, key: Key, download: Download, erased: int) -> None:
        from ragcache.store.format import from_bytes

        with self._tolerating(), suppress(FileNotFoundError):
            download.receive(self._bucket.pieces(path(key)))
            try:
                file = self._entry_file(key, from_bytes(download.data))
                entry, _ = file.whole(), file.anchors()
            except DamagedEntryError as error:
                logger.warning("Discarding damaged KV from the shared store: %s", error)
                self._bucket.delete([path(key)])
                return
            with self._adopting:
                if erased == self._erased:
                    self._keep(key, entry, download.data)

    def _sizes(self, tenant: str) -> dict[Key, int]:
        with self._tolerating():
            if not self._bucket.paused:
                return {key: listed.size for key, listed in self._objects.of(tenant).items()} | super()._sizes(tenant)
        return super()._sizes(tenant)

    def _erase_here(self, tenant: str | None, spans: Collection[str]) -> None:
        with self._adopting:
            self._erased += 1
        super().drop(tenant, spans)
        revoked, wanted = self._revoked, set(spans)
        revoked |= {key: True for key in revoked.copy() if key.tenant == tenant and key.span in wanted}

    def _run(self) -> None:
        surveyed = time.monotonic()
        while not self._closed:
            self.sync(even_if_paused=True)
            if time.monotonic() > surveyed + SURVEY_SECONDS:
                surveyed, self._objects.nbytes = time.monotonic(), None  # others have written too
                self._publish_uses()
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()

    def _publish_uses(self) -> None:
        with self._tolerating():
            if self.settings.rank == 0 and not self._bucket.paused and (ranks := self.disk.ranks()):
                self._objects.publish_uses(digest(socket.gethostname(), str(self.disk.folder)), ranks)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if not self._failing:
                logger.warning("The shared store is bypassed until it works again: %s", error)
            self._failing = True
