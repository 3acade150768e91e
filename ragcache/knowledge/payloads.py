"""A chunk's payload. We write one that both LlamaIndex and LangChain read, and we read either one's."""

import json
from dataclasses import dataclass
from typing import Any

from qdrant_client import models

from ragcache.knowledge.validation import clean_text

SPAN_FIELD = "ragcache_span"
"""The id of the chunk's KV. Only points that ragcache wrote have it."""
READ_FIELDS = ["page_content", "metadata", "_node_content", "text", "doc_id", "chunk_id", SPAN_FIELD]

_STOCK_FIELDS = ("_node_type", "document_id", "ref_doc_id")


@dataclass(frozen=True)
class Chunk:
    document_id: str
    chunk_id: str
    text: str
    metadata: dict[str, Any]


def to_payload(chunk: Chunk, span: str) -> dict[str, Any]:
    source = {"1": {"node_id": chunk.document_id}}
    node = {"id_": chunk.chunk_id, "text": chunk.text, "metadata": chunk.metadata, "relationships": source}
    return {
        # LlamaIndex filters on top-level keys.
        **{key: value for key, value in chunk.metadata.items() if key not in (*READ_FIELDS, *_STOCK_FIELDS)},
        "page_content": chunk.text,
        "metadata": chunk.metadata,
        "doc_id": chunk.document_id,
        "chunk_id": chunk.chunk_id,
        SPAN_FIELD: span,
        "_node_type": "TextNode",
        "_node_content": json.dumps(node, ensure_ascii=False),
    }


def is_ours(point: models.Record | models.ScoredPoint) -> bool:
    return SPAN_FIELD in (point.payload or {})


def read_chunk(point: models.Record | models.ScoredPoint) -> Chunk | None:
    """The chunk in a point, or None for a point without text."""
    payload = point.payload or {}
    if is_ours(point):
        return Chunk(payload["doc_id"], payload["chunk_id"], payload["page_content"], payload["metadata"])
    if node := _node(payload):
        text, metadata = node.get("text") or _as_dict(node.get("text_resource")).get("text"), node.get("metadata")
    else:
        text, metadata = payload.get("page_content") or payload.get("text"), payload.get("metadata")
    if not isinstance(text, str) or not text.strip():
        return None
    metadata = _as_dict(metadata)
    source = payload.get("doc_id") if payload.get("doc_id") != "None" else None  # LlamaIndex's word for no document
    return Chunk(str(source or metadata.get("source") or point.id), str(point.id), clean_text(text), metadata)


def embedded_forms(point: models.Record, chunk: Chunk) -> list[str]:
    """The texts that the point's vector may have been made from: LlamaIndex puts metadata in front."""
    node = {} if is_ours(point) else _node(point.payload or {})
    hidden = node.get("excluded_embed_metadata_keys") or ()
    header = "\n".join(f"{key}: {value}" for key, value in chunk.metadata.items() if key not in hidden)
    return [chunk.text, f"{header}\n\n{chunk.text}"] if node and header else [chunk.text]


def has_flat_metadata(point: models.Record) -> bool:
    """Whether metadata is filtered by top-level keys, as in LlamaIndex, and not under `metadata`."""
    payload = point.payload or {}
    nested = isinstance(payload.get("metadata"), dict) and "_node_content" not in payload
    return not (nested or "page_content" in payload)


def _node(payload: dict[str, Any]) -> dict[str, Any]:
    try:
        return _as_dict(json.loads(payload.get("_node_content", "{}")))
    except (TypeError, ValueError):
        return {}


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
