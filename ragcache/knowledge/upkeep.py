"""The life of loose spans, and the work that prompts leave for the background."""

import logging
import threading
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

from ragcache.knowledge.keeper import Keeper, by_span
from ragcache.knowledge.owners import Owners
from ragcache.knowledge.records import Changes

log = logging.getLogger(__name__)

MAX_QUEUED = 10_000
"""Past this many waiting texts, more are passed over: a later prompt or retrieval brings them back."""
_HEAD_START_SECONDS = 0.25
"""A retriever offers its texts just before the prompt that holds them, which must reach the model first."""


class Upkeep:
    """Thread-safe. `offer` and `note_use` only enqueue."""

    def __init__(self, keeper: Keeper, owners: Owners, *, within_budget: bool) -> None:
        self._keeper = keeper
        self._owners = owners
        self._loose = owners.loose
        self._within_budget = within_budget
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="ragcache-upkeep")
        self._queue_lock = threading.Lock()
        self._offered: dict[str, str] = {}
        self._missing: dict[str, str] = {}
        self._used: set[str] = set()
        self._scheduled = False
        self._closing = threading.Event()
        keeper.on_release = self._withdraw

    def keep(self, texts: Iterable[str]) -> Changes:
        """Make the texts loose spans, and compute their KV."""
        spans = by_span(texts)
        changes = self._add(spans)
        self.expire()
        self._warm(spans, changes)
        return changes

    def forget(self, spans: Collection[str]) -> int:
        """Returns how many of the spans were loose."""
        with self._keeper.lock:
            self._withdraw(spans)
            if loose := [span for span in spans if span in self._loose]:
                self._keeper.begin()
                self._loose.remove(loose)
                self._keeper.release(loose)
        return len(loose)

    def expire(self) -> None:
        with self._keeper.lock:
            self.forget(self._loose.expired())

    def offer(self, texts: Iterable[str]) -> None:
        """Like `keep`, in the background. A text that has an owner gets no second one, and so goes when that does."""
        spans = by_span(texts)
        with self._queue_lock:
            if len(self._offered) < MAX_QUEUED:
                self._offered.update(spans)
            self._schedule()

    def note_use(self, used: list[str], missing: list[str]) -> None:
        """A prompt held these texts: keep them from expiring, and rebuild the KV that it lacked."""
        cold = by_span(missing)
        loose = [span for span in by_span(used) | cold if span in self._loose]
        if cold or loose:
            with self._queue_lock:
                self._used.update(loose)
                if len(self._missing) < MAX_QUEUED:
                    self._missing.update(cold)
                self._schedule()

    def close(self) -> None:
        """Finish the work that is queued."""
        with self._queue_lock:
            self._closing.set()
        self._worker.shutdown()

    def _add(self, spans: dict[str, str]) -> Changes:
        with self._keeper.lock:
            known = sum(span in self._loose for span in spans)
            if spans:
                self._keeper.begin()
                self._loose.add(spans)
                self._keeper.admit(spans.values())
        return Changes(added=len(spans) - known, unchanged=known)

    def _warm(self, spans: dict[str, str], changes: Changes) -> None:
        cold = [spans[span] for span in self._keeper.cold(spans)]
        self._keeper.warm(cold, len(cold), changes, forced=0 if self._within_budget else len(cold))

    def _withdraw(self, spans: Collection[str]) -> None:
        with self._queue_lock:
            for span in spans:
                self._offered.pop(span, None)

    def _schedule(self) -> None:
        if not self._scheduled and not self._closing.is_set():
            self._scheduled = True
            self._worker.submit(self._work)

    def _work(self) -> None:
        try:
            with self._keeper.lock:
                with self._queue_lock:
                    offered, missing, used = self._offered, self._missing, self._used
                    self._offered, self._missing, self._used, self._scheduled = {}, {}, set(), False
                self._loose.touch(used | offered.keys())
                unowned = self._owners.unowned(offered)
                new = {span: text for span, text in offered.items() if span in unowned}
                self._add(new)
                self._keeper.admit(offered.values())
                self.expire()
            if new:
                self._closing.wait(_HEAD_START_SECONDS)
            # What a prompt has just lacked is worth more than what the store evicts for it.
            self._keeper.warm(missing.values(), len(missing), Changes(), forced=len(missing))
            self._warm(new, Changes())
        except Exception as error:
            log.warning("KV could not be computed in the background, which costs only time: %s", error)
