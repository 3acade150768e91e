"""Keeps the stored KV in step with its owners: computes what is owned, erases what is not."""

import threading
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate, islice

from ragcache.knowledge.binding import Binding
from ragcache.knowledge.cutting import span_of
from ragcache.knowledge.folder import Folder
from ragcache.knowledge.owners import Owners
from ragcache.knowledge.records import Changes, Progress
from ragcache.prompt.recognise import Recogniser

_BATCH = 64


def by_span(texts: Iterable[str]) -> dict[str, str]:
    """The texts that are long enough to have KV."""
    return {span: text for text in texts if (span := span_of(text))}


class Keeper:
    """Thread-safe. An owner must be in place before its KV is asked for, and gone before it is released."""

    def __init__(self, folder: Folder, binding: Binding, owners: Owners) -> None:
        self._folder = folder
        self._binding = binding
        self._engine = binding.engine
        self._owners = owners
        self.lock = threading.RLock()
        """Held from finding that a span has no owner until its KV is gone."""
        self.in_doubt = folder.unfinished
        """Whether work was cut short, so that some KV may have no owner."""
        self.on_release: Callable[[Collection[str]], None] = lambda spans: None
        self._recogniser: Recogniser | None = None
        self._recognised: dict[str, str] = {}

    def begin(self) -> None:
        """Call before changing owners or KV. If the process then dies, the next one sweeps."""
        self._binding.record()
        self._folder.unfinished = True

    def recogniser(self) -> Recogniser:
        """Knows every owned text. It is built on first use and kept current from then on."""
        if self._recogniser is None:
            with self.lock:
                if self._recogniser is None:
                    chunks = {span: chunk.text for span, chunk in self._owners.scan() if span}
                    self._recognised = chunks | self._owners.loose.texts()
                    self._recogniser = Recogniser(self._recognised.values())
        return self._recogniser

    def recognised(self) -> set[str]:
        with self.lock:
            return set(self._recognised)

    def admit(self, texts: Iterable[str]) -> None:
        """Have prompts recognise texts that have gained an owner."""
        with self.lock:
            if self._recogniser is not None:
                for span, text in by_span(texts).items():
                    if span not in self._recognised:
                        self._recognised[span] = text
                        self._recogniser.add(text)

    def release(self, spans: Iterable[str], *, text_erased: bool = False) -> None:
        """Erase those of the spans that have no owner. If any text was erased, the prefix caches go too."""
        with self.lock:
            try:
                if (gone := self._owners.unowned(spans)) or text_erased:
                    self.on_release(gone)
                    for span in gone:
                        if self._recogniser is not None and (text := self._recognised.pop(span, None)):
                            self._recogniser.remove(text)
                    self._binding.drop(list(gone))
            except BaseException:
                self.in_doubt = True
                raise

    def sweep(self) -> None:
        """Erase all KV that has no owner."""
        with self.lock:
            self.release([*self._binding.held(), *self._recognised])
            self.in_doubt = False

    def cold(self, spans: Collection[str]) -> list[str]:
        """Those of the spans that have no KV."""
        with self.lock:  # so that a release which found no owner has finished
            held = self._binding.held() if spans else {}
        return [span for span in spans if span not in held]

    def warm(
        self,
        texts: Iterable[str],
        total: int,
        changes: Changes,
        *,
        forced: int,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Compute KV for `total` cold texts, in order, and count it in `changes`.

        The first `forced` may evict other KV. After them, it stops at the first text that does not fit.
        """
        remaining, done, fitted, promised = iter(texts), 0, 0, 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(done, total)

        batch: list[str] = []
        while batch := [*batch, *islice(remaining, _BATCH - len(batch))]:
            advance(0)
            costs = self._engine.cost(batch)
            room = max(self._engine.room() - promised, 0)
            fitting = sum(needed <= room for needed in accumulate(cost.bytes for cost in costs))
            if not (costs := costs[: max(fitting, forced - fitted)]):
                changes.cold_chunks += total - fitted
                return
            size = sum(cost.bytes for cost in costs)
            if dry_run:
                promised += size
                tokens = sum(cost.tokens for cost in costs)
            else:
                tokens = self._compute(by_span(batch[: len(costs)]), advance)
            if tokens:
                changes.computed_chunks += len(costs)
                changes.computed_tokens += tokens
                changes.computed_bytes += size
            fitted += len(costs)
            batch = batch[len(costs) :]

    def _compute(self, texts: dict[str, str], advance: Callable[[int], None]) -> int:
        gone = self._owners.unowned(texts)
        if len(gone) == len(texts):
            return 0
        self.begin()
        try:
            tokens = self._engine.compute([text for span, text in texts.items() if span not in gone], advance)
        except BaseException:
            self.in_doubt = True
            raise
        self.release(texts)  # an owner may have gone while its KV was being computed
        return tokens
