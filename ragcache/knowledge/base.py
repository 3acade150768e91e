"""An open knowledge base: its parts, and the operations that involve several of them."""

import logging
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from qdrant_client import QdrantClient

from ragcache.errors import InputError, RagCacheError
from ragcache.knowledge.binding import Binding
from ragcache.knowledge.catalog import Catalog
from ragcache.knowledge.census import Census
from ragcache.knowledge.connect import open_collection
from ragcache.knowledge.embedder import EmbedFunction
from ragcache.knowledge.folder import Folder, storage_errors
from ragcache.knowledge.follow import Follower
from ragcache.knowledge.foresight import Foresight
from ragcache.knowledge.keeper import Keeper, by_span
from ragcache.knowledge.loose import LooseSpans
from ragcache.knowledge.owners import Owners
from ragcache.knowledge.records import Changes, Document, Followed, Progress, Status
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
        log.warning("Tidying up is put off until the next write: %s", error)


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
            known = self.folder.manifest
            with storage_errors(path):
                self.collection = open_collection(self.folder, settings, client)
            opened.callback(self.collection.qdrant.close)
            tenant = self._tenant()
            if known.model and known.qdrant != self.folder.manifest.qdrant and tenant not in (None, known.tenant):
                raise InputError(
                    f"{path} belongs to the collection in {known.qdrant}: use another folder for this one."
                )
            self._binding = Binding(self.folder, settings, tenant, switch_model=switch_model)
            self.engine = self._binding.engine
            opened.callback(self.engine.close)
            self.catalog = Catalog(self.collection)
            self.space = VectorSpace(self.collection, embed or settings.embedder, settings.device)
            self.owners = Owners(self.collection, self.catalog, LooseSpans(self.folder, settings.loose_ttl))
            self.keeper = Keeper(self.folder, self._binding, self.owners)
            self.upkeep = Upkeep(self.keeper, self.owners, within_budget=settings.precompute != "all")
            self.foresight = Foresight(self.keeper)
            self._writer = Writer(self.folder, self.collection, self.catalog, self.space, settings.chunk_size)
            self._follower = Follower(self.folder, self._binding, self.owners, self.keeper, settings.precompute)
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
        cold, forced = self._to_warm(outcome.owned, self.catalog.spans() if warm_all else ())
        self.keeper.warm(self.owners.document_texts(cold), len(cold), outcome.changes, forced=forced, progress=progress)
        return outcome.changes

    def preview(self, documents: Iterable[Document], remove: list[str]) -> Changes:
        """What `write` would do with `warm_all`. Room that its removals would free is not counted."""
        self.collection.check_writable()
        outcome = Outcome()
        new: dict[str, str] = {}
        for batch in batches(documents):
            new |= by_span(self._writer.preview(batch, outcome))
        self._writer.remove(remove, outcome, dry_run=True)
        cold, forced = self._to_warm(outcome.owned, set(self.catalog.spans()) - outcome.released)
        new |= by_span(self.owners.document_texts([span for span in cold if span not in new]))
        texts = (new[span] for span in cold if span in new)
        self.keeper.warm(texts, len(cold), outcome.changes, forced=forced, dry_run=True)
        return outcome.changes

    def follow(self, progress: Progress | None) -> Followed:
        if not self.collection.config():
            raise InputError(
                f"Qdrant has no collection {self.collection.name}: give its place and name, or ingest first."
            )
        self._tidy()
        grace = 0 if self.collection.stamp else self.settings.follow_grace  # we never delete in order to add again
        return self._follower.catch_up(grace, progress)

    def pin(self, document_ids: set[str], until: float) -> int:
        chunks = [chunk for _, chunk in self.owners.scan() if chunk.document_id in document_ids]
        spans = by_span(chunk.text for chunk in chunks)
        cold = [spans[span] for span in self.keeper.cold(spans if until else ())]
        self.keeper.warm(cold, len(cold), Changes(), forced=len(cold))
        with storage_errors(self.folder.path):
            self.engine.pin(spans, until)
        return len({chunk.document_id for chunk in chunks})

    def status(self) -> Status:
        return self._census().status(self.folder, self._binding)

    def close(self) -> None:
        with self._opened:
            self.foresight.close()
            self.upkeep.close()
            with _or_later():
                self._tidy()
                if self.folder.unfinished and not self.folder.manifest.qdrant:
                    self._census().save(self.folder)
                self.folder.unfinished = self.keeper.in_doubt

    def _tenant(self) -> str | None:
        """Another program's collection has no stamp, so those who share its KV know it by its address."""
        if stamp := self.collection.stamp:
            return stamp.tenant
        place = self.folder.manifest.qdrant or ""
        if (
            (self.settings.shared_store or self.folder.manifest.shared_store)
            and "://" in place
            and self.collection.config()
        ):
            return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{place.rstrip('/')}/collections/{self.collection.name}"))
        return None

    def _census(self) -> Census:
        if stamp := self.collection.stamp:
            records = self.catalog.records()
            chunks = sum(record.chunk_count for record in records)
            spans = set(self.catalog.spans())
            return Census(documents=len(records), chunks=chunks, spans=spans, embedder=stamp.embedder)
        found = [(span, chunk.document_id) for span, chunk in self.owners.scan()]
        documents = {document_id for _, document_id in found}
        return Census(documents=len(documents), chunks=len(found), spans={span for span, _ in found if span})

    def _to_warm(self, written: set[str], others: Iterable[str]) -> tuple[list[str], int]:
        """The spans to compute KV for, and how many at the front may evict other KV.

        The order is the same in every run, so one that filled the budget leaves nothing for the next.
        """
        if self.settings.precompute == "lazy":
            return [], 0
        cold = set(self.keeper.cold(written.union(others)))
        forced = cold & written if self.settings.precompute == "all" else set()
        return [*forced, *sorted(cold - forced)], len(forced)

    def _tidy(self) -> None:
        """Finish what a crash or a failure cut short, and let unused loose spans go."""
        if self.keeper.in_doubt:
            self._writer.settle()
            self.keeper.sweep()
        self.upkeep.expire()
