"""`RagCacheRetriever`: searches a knowledge base, or gives KV to what another retriever finds."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from typing import Any, Self

from langchain_core.callbacks import AsyncCallbackManagerForRetrieverRun, CallbackManagerForRetrieverRun
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from pydantic import ConfigDict, Field, model_validator

import ragcache
from ragcache import Hit, InputError
from ragcache.interface import Interface


class RagCacheRetriever(BaseRetriever):
    """Searches `rag`. Given a `retriever`, it returns what that finds, and has `rag` compute its KV in the background.

    `k` and `filter` may also be given with a call.
    """

    model_config = ConfigDict(extra="forbid")

    rag: Interface = Field(exclude=True)
    retriever: Runnable[str, list[Document]] | None = None
    k: int | None = Field(None, ge=1)
    """The most documents to return. Left out: 8 from `rag`, or all that `retriever` finds."""
    filter: Any = None
    """As in `RagCache.search`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.retriever is not None and self.filter is not None:
            raise InputError("`filter` is for the knowledge base: set the wrapped retriever's own filter instead.")
        return self

    def add_documents(self, documents: Sequence[Document], ids: Sequence[str] | None = None) -> list[str]:
        """Adds or replaces documents, and returns their ids once their KV is stored.

        A document without an id gets a hash of its content. A wrapped retriever is given the documents to store.
        """
        if ids is not None and (isinstance(ids, str) or len(ids) != len(documents)):
            raise InputError(f"Give a list of {len(documents)} ids, one for each document.")
        if self.retriever is None:
            ids = ids or [document.id or _content_id(document) for document in documents]
            pairs = zip(ids, documents, strict=True)
            self.rag.upsert_many(ragcache.Document(id, doc.page_content, doc.metadata) for id, doc in pairs)
            return list(ids)
        if not hasattr(self.retriever, "add_documents"):
            raise InputError(f"A {type(self.retriever).__name__} takes no documents: add them where it searches.")
        added: list[str] = self.retriever.add_documents(list(documents), **({"ids": list(ids)} if ids else {}))
        self.rag.precompute([document.page_content for document in documents])
        return added

    async def aadd_documents(self, documents: Sequence[Document], ids: Sequence[str] | None = None) -> list[str]:
        return await asyncio.to_thread(self.add_documents, documents, ids)

    def delete(self, ids: Sequence[str]) -> bool:
        """Erases documents and their KV. Returns whether any of them existed."""
        if self.retriever is not None:
            raise InputError("Delete from the wrapped retriever's own store, then call rag.forget(texts).")
        return bool(self.rag.remove(*([ids] if isinstance(ids, str) else ids)))

    async def adelete(self, ids: Sequence[str]) -> bool:
        return await asyncio.to_thread(self.delete, ids)

    # LangChain does not hand a retriever its config, whose `configurable` may hold the wrapped one's filter.
    def invoke(self, input: str, config: RunnableConfig | None = None, **kwargs: Any) -> list[Document]:
        return super().invoke(input, config, configurable=ensure_config(config)["configurable"], **kwargs)

    async def ainvoke(self, input: str, config: RunnableConfig | None = None, **kwargs: Any) -> list[Document]:
        return await super().ainvoke(input, config, configurable=ensure_config(config)["configurable"], **kwargs)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, configurable: Any = None, **kwargs: Any
    ) -> list[Document]:
        if self.retriever is None:
            return self._search(query, **kwargs)
        config = RunnableConfig(callbacks=run_manager.get_child(), configurable=configurable)
        return self._offer(self.retriever.invoke(query, config, **kwargs), kwargs)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, configurable: Any = None, **kwargs: Any
    ) -> list[Document]:
        if self.retriever is None:
            return await asyncio.to_thread(self._search, query, **kwargs)
        config = RunnableConfig(callbacks=run_manager.get_child(), configurable=configurable)
        found = await self.retriever.ainvoke(query, config, **kwargs)
        return await asyncio.to_thread(self._offer, found, kwargs)

    def _search(self, query: str, verbose: bool = False, **given: Any) -> list[Document]:
        """`verbose` is the callbacks' argument, which `invoke` passes on with the rest."""
        merged: list[tuple[str, Any]] = [("k", self.k), ("filter", self.filter), *given.items()]
        return list(map(_document, self.rag.search(query, **{name: one for name, one in merged if one is not None})))

    def _offer(self, found: list[Document], given: dict[str, Any]) -> list[Document]:
        found = found[: given.get("k", self.k)]
        self.rag.precompute([document.page_content for document in found], wait=False)
        return found


def _document(hit: Hit) -> Document:
    metadata = {"document_id": hit.document_id, "score": hit.score, **hit.metadata}
    return Document(hit.text, id=hit.chunk_id, metadata=metadata)


def _content_id(document: Document) -> str:
    content = json.dumps([document.page_content, document.metadata], default=str)
    return hashlib.sha256(content.encode()).hexdigest()[:32]
