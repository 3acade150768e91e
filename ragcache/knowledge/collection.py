"""A Qdrant collection's identity: whether ragcache wrote it, and its schema."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from qdrant_client import models

from ragcache.errors import BackendError, InputError
from ragcache.knowledge.filters import metadata_path
from ragcache.knowledge.names import FORMAT, check_format
from ragcache.knowledge.payloads import SPAN_FIELD
from ragcache.knowledge.qdrant import Qdrant

MAX_INDEXED_KEYS = 32

_Schema = models.PayloadSchemaType
_SCHEMAS = {str: _Schema.KEYWORD, bool: _Schema.BOOL, int: _Schema.FLOAT, float: _Schema.FLOAT}


class Stamp(BaseModel):
    """Kept in the metadata of a collection that ragcache made, and shared by all who open it."""

    format: int = FORMAT
    tenant: str
    embedder: str | None


class Collection:
    """Chunks are in the collection `name`. If ragcache made it, `records` holds one point for each document.

    Nothing is created until there is something to write, and another program's collection is never written to.
    """

    def __init__(self, qdrant: Qdrant, name: str) -> None:
        self.qdrant = qdrant
        self.name = name
        self.records = f"{name}_documents"
        self._config: models.CollectionConfig | None = None
        self._stamp: Stamp | None = None
        self._indexed: set[str] | None = None

    def config(self) -> models.CollectionConfig | None:
        """None while the collection does not exist."""
        if self._config is None:
            with self.qdrant.session() as client:
                if not client.collection_exists(self.name):
                    return None
                config = client.get_collection(self.name).config
            if stamp := (config.metadata or {}).get("ragcache"):
                check_format(stamp.get("format"), f"The collection {self.name}")
                self._stamp = Stamp(**stamp)
            self._config = config
        return self._config

    @property
    def stamp(self) -> Stamp | None:
        """None unless the collection exists and ragcache made it."""
        self.config()
        return self._stamp

    def check_writable(self) -> None:
        if self.config() and not self.stamp:
            raise InputError(
                f"The collection {self.name} belongs to another program, and ragcache never writes to it: "
                "change it there and run `follow`, or name a new collection."
            )

    def create(self, stamp: Stamp, dimensions: int) -> None:
        """Create the collection. Several processes may try at once: the first one's stamp stays."""
        vectors = models.VectorParams(size=dimensions, distance=models.Distance.COSINE)
        self._create(self.records, {}, stamp)  # first, so that a stamped collection always has its records
        self._create(self.name, vectors, stamp)
        self.check_writable()

    def _create(self, name: str, vectors: Any, stamp: Stamp) -> None:
        with self.qdrant.session() as client:
            if client.collection_exists(name):
                if "ragcache" not in (client.get_collection(name).config.metadata or {}):
                    raise InputError(f"The collection {name} belongs to another program: name a new collection.")
                return
        try:
            with self.qdrant.session() as client:
                client.create_collection(name, vectors, metadata={"ragcache": stamp.model_dump()})
        except BackendError:
            with self.qdrant.session() as client:
                if not client.collection_exists(name):
                    raise

    def index(self, metadata: Iterable[dict[str, Any]]) -> None:
        """On a server, make sure of a payload index for our own fields and for the first top-level metadata keys."""
        if self.qdrant.local:
            return
        wanted = dict.fromkeys(("doc_id", SPAN_FIELD), _Schema.KEYWORD)
        for key, value in (item for one in metadata for item in one.items()):
            if "." not in key and (schema := _SCHEMAS.get(type(value[0] if value and type(value) is list else value))):
                with suppress(InputError):
                    wanted.setdefault(metadata_path(key), schema)
        with self.qdrant.session() as client:
            if self._indexed is None:
                client.create_payload_index(self.records, "revision", _Schema.KEYWORD)
                self._indexed = set(client.get_collection(self.name).payload_schema)
            for path, schema in wanted.items():
                if path not in self._indexed and len(self._indexed) < MAX_INDEXED_KEYS + 2:
                    client.create_payload_index(self.name, path, schema)
                    self._indexed.add(path)
