"""Who refers to a span: one of our documents, a chunk that another program wrote, or a loose span."""

from collections.abc import Iterable, Iterator

from ragcache.knowledge.catalog import Catalog, slices
from ragcache.knowledge.collection import Collection
from ragcache.knowledge.cutting import span_of
from ragcache.knowledge.loose import LooseSpans
from ragcache.knowledge.payloads import READ_FIELDS, Chunk, is_ours, read_chunk

_TEXTS_PER_REQUEST = 256


class Owners:
    def __init__(self, collection: Collection, catalog: Catalog, loose: LooseSpans) -> None:
        self._collection = collection
        self._catalog = catalog
        self.loose = loose
        self._foreign: set[str] = set()
        self._scanned = False

    def scan(self) -> Iterator[tuple[str, Chunk]]:
        """Every chunk in the collection, with its span. Only a scan that ends renews what others are known to own."""
        if not self._collection.config():
            return
        foreign = set()
        for point in self._collection.qdrant.scroll(self._collection.name, READ_FIELDS):
            if chunk := read_chunk(point):
                span = span_of(chunk.text)
                if not is_ours(point):
                    foreign.add(span)
                yield span, chunk
        self._foreign, self._scanned = foreign, True

    def retrieved(self, texts: Iterable[str]) -> None:
        """Note texts that a search has just found, which may be newer than the last scan."""
        if not self._collection.stamp:
            self._foreign.update(map(span_of, texts))

    def unowned(self, spans: Iterable[str]) -> set[str]:
        rest = {span for span in spans if span not in self.loose and span not in self._foreign}
        if rest and not self._scanned and not self._collection.stamp:
            rest -= {span for span, _ in self.scan()}
        return rest - self._catalog.points(rest).keys() if rest else rest

    def document_texts(self, spans: list[str]) -> Iterator[str]:
        """The texts of those spans that our documents still own, in order, fetched as they are needed."""
        for some in slices(spans, _TEXTS_PER_REQUEST):
            points = self._catalog.points(some)
            if ids := [points[span] for span in some if span in points]:
                with self._collection.qdrant.session() as client:
                    stored = client.retrieve(self._collection.name, ids, ["page_content"])
                texts = {point.id: (point.payload or {})["page_content"] for point in stored}
                yield from (texts[id] for id in ids if id in texts)
