"""An open knowledge base: its parts, and the operations that involve several of them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from qdrant_client import QdrantClient

from ragcache.errors import InputError, RagCacheError
from ragcache.knowledge.binding import Binding
from ragcache.knowledge.catalog import Catalog
from ragcache.knowledge.embedder import EmbedFunction
from ragcache.knowledge.folder import Folder, storage_errors
from ragcache.knowledge.follow import follow
from ragcache.knowledge.keeper import Keeper, by_span
from ragcache.knowledge.loose import LooseSpans
from ragcache.knowledge.opening import open_collection
from ragcache.knowledge.owners import Owners
from ragcache.knowledge.records import Changes, Document, Followed, KVStatus, Progress, Status
from ragcache.knowledge.upkeep import Upkeep
from ragcache.knowledge.vectors import VectorSpace
from ragcache.knowledge.writer import Outcome, Writer, batches
from ragcache.settings import Settings

log = logging.getLogger(__name__)


@contextmanager
def _or_later() -> Iterator[None]:
    try:
        yield
    except RagCacheError as error:
        log.warning("Erasing unused KV is put off until the next write: %s", error)


class KnowledgeBase:
    """Thread-safe, except that nothing may be running when it is closed."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        client: QdrantClient | None,
        embed: EmbedFunction | None,
        *,
        switch_model: bool,
    ) -> None:
        self.settings = settings
        with ExitStack() as opened:
            self.folder = Folder(path)
            opened.callback(self.folder.close)
            with storage_errors(path):
                self.collection = open_collection(self.folder, settings, client)
            opened.callback(self.collection.qdrant.close)
            stamp = self.collection.stamp
            self._binding = Binding(self.folder, settings, stamp.tenant if stamp else None, switch_model=switch_model)
            self.engine = self._binding.engine
            opened.callback(self.engine.close)
            self.catalog = Catalog(self.collection)
            self.space = VectorSpace(self.collection, embed or settings.embedder)
            self.owners = Owners(self.collection, self.catalog, LooseSpans(self.folder, settings.loose_ttl))
            self.keeper = Keeper(self.folder, self._binding, self.owners)
            self.upkeep = Upkeep(self.keeper, self.owners, within_budget=settings.precompute != "all")
            self._writer = Writer(self.folder, self.collection, self.catalog, self.space, settings.chunk_size)
            with _or_later():
                self._tidy()
            self._opened = opened.pop_all()

    def write(
        self, documents: Iterable[Document], remove: list[str], *, warm_all: bool, progress: Progress | None
    ) -> Changes:
        """Index, remove, erase and compute, in that order: text that moves between documents keeps its KV."""
        self.collection.check_writable()
        self._tidy()
        outcome = Outcome()
        try:
            for batch in batches(documents):
                self.keeper.begin()
                self._writer.write(batch, outcome, self.keeper.admit)
            if remove and self.collection.stamp:
                self.keeper.begin()
                self._writer.remove(remove, outcome)
        except BaseException:
            self.keeper.in_doubt = True
            with _or_later():
                self.keeper.release(outcome.released)
            raise
        self.keeper.release(outcome.released, text_erased=bool(outcome.changes.updated or outcome.changes.removed))
        if self.settings.precompute != "lazy":
            cold = self.keeper.cold(outcome.owned | dict.fromkeys(self.catalog.spans() if warm_all else ()))
            self._warm(self.owners.document_texts(cold), len(cold), outcome.changes, progress=progress)
        return outcome.changes

    def preview(self, documents: Iterable[Document], remove: list[str]) -> Changes:
        """What `write` would do with `warm_all`. Room that its removals would free is not counted."""
        self.collection.check_writable()
        outcome = Outcome()
        new: dict[str, str] = {}
        for batch in batches(documents):
            new |= by_span(self._writer.preview(batch, outcome))
        self._writer.remove(remove, outcome, dry_run=True)
        if self.settings.precompute != "lazy":
            staying = [span for span in self.catalog.spans() if span not in outcome.released]
            cold = self.keeper.cold(outcome.owned | dict.fromkeys(staying))
            texts = [new[span] for span in cold if span in new]
            texts += self.owners.document_texts([span for span in cold if span not in new])
            self._warm(texts, len(texts), outcome.changes, dry_run=True)
        return outcome.changes

    def follow(self, progress: Progress | None) -> Followed:
        if not self.collection.config():
            raise InputError(
                f"Qdrant has no collection {self.collection.name}: give its place and name, or ingest first."
            )
        self._tidy()
        return follow(
            self.folder,
            self._binding,
            self.owners,
            self.keeper,
            grace=0 if self.collection.stamp else self.settings.follow_grace,  # we never delete in order to add again
            precompute=self.settings.precompute,
            progress=progress,
        )

    def status(self) -> Status:
        stamp = self.collection.stamp
        if stamp:
            records = self.catalog.records()
            documents, chunks = len(records), sum(record.chunk_count for record in records)
            spans = set(self.catalog.spans())
        else:
            found = [(span, chunk.document_id) for span, chunk in self.owners.scan()]
            documents, chunks = len({document_id for _, document_id in found}), len(found)
            spans = {span for span, _ in found if span}
        held = self._binding.held()
        coverage = len(spans & held.keys()) / len(spans) if spans else 1.0
        return Status(
            documents=documents,
            chunks=chunks,
            loose_spans=len(self.owners.loose),
            kv=KVStatus(len(held), sum(held.values()), self.engine.room(), coverage),
            model=self.folder.manifest.model,
            embedder=stamp.embedder if stamp else None,
            collection=self.collection.name,
        )

    def close(self) -> None:
        with self._opened:
            self.upkeep.close()
            with _or_later():
                self._tidy()
            self.folder.unfinished = self.keeper.in_doubt

    def _warm(
        self,
        texts: Iterable[str],
        total: int,
        changes: Changes,
        *,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> None:
        budget = self.settings.precompute == "budget"
        self.keeper.warm(texts, total, changes, within_budget=budget, dry_run=dry_run, progress=progress)

    def _tidy(self) -> None:
        """Finish what a crash or a failure cut short, and let unused loose spans go."""
        if self.keeper.in_doubt:
            self._writer.settle()
            self.keeper.sweep()
        self.upkeep.expire()
