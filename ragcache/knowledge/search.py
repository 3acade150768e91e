"""Vector search that sees each document in exactly one version, also while it is being replaced."""

from qdrant_client import models

from ragcache.errors import InputError
from ragcache.knowledge.catalog import Catalog, Record
from ragcache.knowledge.collection import Collection
from ragcache.knowledge.filters import MetadataFilter, matching, to_qdrant
from ragcache.knowledge.payloads import READ_FIELDS, SPAN_FIELD, is_ours, read_chunk
from ragcache.knowledge.validation import clean_text
from ragcache.knowledge.vectors import VectorSpace
from ragcache.records import Hit

MAX_K = 1000
MAX_QUESTION_CHARS = 100_000


def search(
    collection: Collection, catalog: Catalog, space: VectorSpace, question: str, k: int, filter: MetadataFilter | None
) -> list[Hit]:
    """The `k` nearest chunks, best first."""
    question = clean_text(question, "question")
    if not question.strip() or len(question) > MAX_QUESTION_CHARS:
        raise InputError(f"The question is empty or too long: give 1 to {MAX_QUESTION_CHARS:,} characters.")
    if isinstance(k, bool) or not isinstance(k, int) or not 1 <= k <= MAX_K:
        raise InputError(f"k must be a whole number from 1 to {MAX_K}, not {k!r}.")
    if not collection.config():
        return []
    layout = space.layout()
    must = to_qdrant(filter, flat=layout.flat_metadata, id_path=layout.id_path)
    vector = space.embedder.question(question).tolist()

    pinned: dict[str, Record | None] = {}  # documents caught in mid-write, and the version to which each is held
    with collection.qdrant.session() as client:
        while True:
            must_not: list[models.Condition] = [_outside(id, record) for id, record in pinned.items()]
            points = client.query_points(
                collection.name,
                vector,
                using=layout.vector_name or None,
                query_filter=models.Filter(must=must, must_not=must_not) if must or must_not else None,
                limit=k,
                with_payload=READ_FIELDS,
            ).points
            found = [(point, chunk) for point in points if (chunk := read_chunk(point))]
            ours = {str(point.id): chunk.document_id for point, chunk in found if is_ours(point)}
            records = catalog.fetch({*pinned, *ours.values()})
            stale = {point: id for point, id in ours.items() if id not in records or point not in records[id].chunks}
            pins = {id: records.get(id) for id in (*pinned, *stale.values())}
            if pins == pinned:
                return [
                    Hit(chunk.document_id, chunk.chunk_id, chunk.text, point.score, chunk.metadata)
                    for point, chunk in found
                    if point.id not in stale
                ]
            pinned = pins


def _outside(document_id: str, record: Record | None) -> models.Filter:
    """The chunks that we wrote for a document and that `record` does not name."""
    spared: list[models.Condition] = [models.IsEmptyCondition(is_empty=models.PayloadField(key=SPAN_FIELD))]
    if record and record.chunks:
        spared.append(models.HasIdCondition(has_id=[entry.point for entry in record.entries()]))
    return models.Filter(must=[matching("doc_id", [document_id])], must_not=spared)
