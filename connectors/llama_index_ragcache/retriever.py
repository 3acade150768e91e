"""`RagCacheRetriever`: searches a knowledge base, or gives KV to what another retriever finds."""

import asyncio
import warnings
from collections.abc import Collection, Sequence

from llama_index.core.callbacks import CallbackManager
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import BaseNode, NodeRelationship, NodeWithScore, QueryBundle, RelatedNodeInfo, TextNode

from ragcache import Document, Hit, InputError
from ragcache.interface import Filter, Interface

_ORIGIN = "llama-index:"
"""With a source document's id, the origin of the nodes that were cut from it."""


class RagCacheRetriever(BaseRetriever):
    """Searches `rag`. Given a `retriever`, it returns what that finds, and has `rag` compute its KV in the background.

    `k`, or `similarity_top_k`, is the most nodes to return: by default 8 from `rag`, or all that `retriever` finds.
    `filter` is as in `RagCache.search`. Of a node from `rag`, the LLM reads the text and the `llm_metadata_keys`.
    """

    def __init__(
        self,
        rag: Interface,
        retriever: BaseRetriever | None = None,
        *,
        k: int | None = None,
        similarity_top_k: int | None = None,
        filter: Filter | None = None,
        llm_metadata_keys: Collection[str] = (),
        callback_manager: CallbackManager | None = None,
    ) -> None:
        super().__init__(callback_manager)
        self.rag, self.retriever, self.filter, self.llm_metadata_keys = rag, retriever, filter, llm_metadata_keys
        self.similarity_top_k = similarity_top_k if k is None else k
        if self.similarity_top_k is not None and self.similarity_top_k < 1:
            raise InputError(f"k must be at least 1, not {self.similarity_top_k}.")
        if retriever is not None and (filter is not None or llm_metadata_keys):
            raise InputError("`filter` and `llm_metadata_keys` are for the knowledge base, not a wrapped retriever.")

    def insert_nodes(self, nodes: Sequence[BaseNode]) -> None:
        """Adds or replaces nodes or whole documents, by id. Returns once their KV is stored."""
        self._own().upsert_many(
            Document(node.id_, node.get_content(), node.metadata, origin=node.ref_doc_id and _ORIGIN + node.ref_doc_id)
            for node in nodes
        )

    def insert(self, document: BaseNode) -> None:
        self.insert_nodes([document])

    def delete_nodes(self, node_ids: Sequence[str]) -> None:
        """Erases what was inserted under these ids, and its KV."""
        if not self._own().remove(*([node_ids] if isinstance(node_ids, str) else node_ids)) and node_ids:
            warnings.warn("Nothing was erased. A retrieved node is a chunk: pass its ref_doc_id.", stacklevel=2)

    def delete_ref_doc(self, ref_doc_id: str) -> None:
        """Erases a document, whether it was inserted whole or as nodes."""
        self._own().remove(ref_doc_id, *self._own().origins().get(_ORIGIN + ref_doc_id, ()))

    async def ainsert_nodes(self, nodes: Sequence[BaseNode]) -> None:
        await asyncio.to_thread(self.insert_nodes, nodes)

    async def ainsert(self, document: BaseNode) -> None:
        await self.ainsert_nodes([document])

    async def adelete_nodes(self, node_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_nodes, node_ids)

    async def adelete_ref_doc(self, ref_doc_id: str) -> None:
        await asyncio.to_thread(self.delete_ref_doc, ref_doc_id)

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        if self.retriever is not None:
            return self._offer(self.retriever.retrieve(query_bundle))
        query = (query_bundle.embedding_strs or [query_bundle.query_str])[0]  # HyDE puts its passage there
        hits = self.rag.search(query, self.similarity_top_k or 8, self.filter)
        return [self._node(hit) for hit in hits]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        if self.retriever is not None:
            return await asyncio.to_thread(self._offer, await self.retriever.aretrieve(query_bundle))
        return await asyncio.to_thread(self._retrieve, query_bundle)

    def _offer(self, found: list[NodeWithScore]) -> list[NodeWithScore]:
        found = found[: self.similarity_top_k]
        self.rag.precompute([node.get_content() for node in found], wait=False)
        return found

    def _node(self, hit: Hit) -> NodeWithScore:
        node = TextNode(
            id_=hit.chunk_id,
            text=hit.text,
            metadata=hit.metadata,
            excluded_llm_metadata_keys=[key for key in hit.metadata if key not in self.llm_metadata_keys],
            relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=hit.document_id)},
        )
        return NodeWithScore(node=node, score=hit.score)

    def _own(self) -> Interface:
        if self.retriever is not None:
            raise InputError("Change the wrapped retriever's own index; rag.forget(texts) erases the KV of old text.")
        return self.rag
