"""The embedder that goes with a collection, and the proof that it does."""

import threading
from dataclasses import dataclass
from statistics import median

import numpy as np
from qdrant_client import models

from ragcache.errors import InputError
from ragcache.knowledge.collection import Collection, Stamp
from ragcache.knowledge.embedder import Embedder, EmbedFunction, FunctionEmbedder, ModelEmbedder, Vectors
from ragcache.knowledge.payloads import READ_FIELDS, embedded_forms, has_flat_metadata, read_chunk
from ragcache.settings import DEFAULT_EMBEDDER

_SAMPLES = 5
_SAME_EMBEDDER_COSINE = 0.9


@dataclass(frozen=True)
class Layout:
    """How a collection is queried."""

    vector_name: str = ""
    flat_metadata: bool = False
    id_path: str = "doc_id"


class VectorSpace:
    """Thread-safe. Vectors from two embedders never meet: a mismatch is an error."""

    def __init__(self, collection: Collection, embedder: str | EmbedFunction | None, device: str) -> None:
        self._device = device
        self._collection = collection
        self._given = embedder
        self._embedder: Embedder | None = None
        self._layout: Layout | None = None
        self._lock = threading.RLock()

    @property
    def embedder(self) -> Embedder:
        """The one given, or else the one that the collection names, or else the default."""
        with self._lock:
            if self._embedder is None:
                self._embedder = self._choose()
            return self._embedder

    def _choose(self) -> Embedder:
        if callable(self._given):
            return FunctionEmbedder(self._given)
        stamp = self._collection.stamp
        if name := self._given or (stamp.embedder if stamp else DEFAULT_EMBEDDER):
            return ModelEmbedder(name, self._device)
        raise InputError(f"The collection {self._collection.name} was embedded by a function: pass it as `embedder=`.")

    def prepare(self, tenant: str) -> None:
        """Get ready to write: create the collection for this embedder if need be, and check that they match."""
        with self._lock:
            if not self._collection.config():
                stamp = Stamp(tenant=tenant, embedder=self.embedder.name)
                self._collection.create(stamp, self.embedder.passages(["size"]).shape[1])
            self.layout()

    def layout(self) -> Layout:
        """How to query the collection, which must exist. Raises if the embedder is not the collection's."""
        with self._lock:
            if self._layout is None:
                stamp = self._collection.stamp
                named = stamp and stamp.embedder and stamp.embedder == self.embedder.name
                self._layout = Layout() if named else self._probe()
            return self._layout or Layout()

    def _probe(self) -> Layout | None:
        """Embed a few stored texts again, and find the vector that they reproduce. None for an empty collection."""
        with self._collection.qdrant.session() as client:
            points, _ = client.scroll(self._collection.name, limit=32, with_payload=READ_FIELDS, with_vectors=True)
        samples = [(point, chunk) for point in points if (chunk := read_chunk(point))][:_SAMPLES]
        if not samples:
            self._check_size()
            return None
        cosines: dict[str, list[float]] = {}
        for point, chunk in samples:
            fresh = self.embedder.passages(embedded_forms(point, chunk))
            for name, stored in (point.vector if isinstance(point.vector, dict) else {"": point.vector}).items():
                if isinstance(stored, list) and np.shape(stored) == fresh.shape[1:]:
                    cosines.setdefault(name, []).append(_best_cosine(fresh, np.array(stored, dtype=np.float32)))
        cosine, name = max(((median(found), name) for name, found in cosines.items()), default=(0.0, ""))
        if cosine < _SAME_EMBEDDER_COSINE:
            raise self._mismatch()
        if self._collection.stamp or has_flat_metadata(samples[0][0]):
            return Layout(name, flat_metadata=not self._collection.stamp)
        return Layout(name, id_path="metadata.source")

    def _check_size(self) -> None:
        config = self._collection.config()
        vectors = config.params.vectors if config else None
        if isinstance(vectors, models.VectorParams) and vectors.size != self.embedder.passages(["size"]).shape[1]:
            raise self._mismatch()

    def _mismatch(self) -> InputError:
        stamp = self._collection.stamp
        return InputError(
            f"The vectors in the collection {self._collection.name} were not made by "
            f"{self.embedder.name or 'the function given'}: set the embedder to "
            f"{(stamp and stamp.embedder) or 'the one that made them'}, or ingest into a new knowledge base."
        )


def _best_cosine(fresh: Vectors, stored: Vectors) -> float:
    norms = np.linalg.norm(fresh, axis=1) * np.linalg.norm(stored)
    if not norms.any():
        return float(not fresh.any() and not stored.any())
    return float(np.max(fresh @ stored / np.maximum(norms, 1e-30)))
