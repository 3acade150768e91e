"""LlamaIndex, with a Qdrant collection that you already have. Needs llama-index-vector-stores-qdrant."""

from tempfile import TemporaryDirectory

from llama_index.core import Document, StorageContext, VectorStoreIndex
from llama_index.vector_stores.qdrant import QdrantVectorStore
from llama_index_pipeline import MiniLM, last_usage
from qdrant_client import QdrantClient
from sample import PASSAGES, QUESTION, report

from llama_index_ragcache import RagCacheLLM
from ragcache import RagCache

client = QdrantClient(":memory:")
storage = StorageContext.from_defaults(vector_store=QdrantVectorStore("handbook", client))
index = VectorStoreIndex.from_documents([Document(text=text) for text in PASSAGES], storage, embed_model=MiniLM())

with TemporaryDirectory() as folder, RagCache(folder, qdrant=client, collection="handbook") as rag:
    rag.follow()  # again whenever the collection has changed

    engine = index.as_query_engine(llm=RagCacheLLM(rag=rag, max_tokens=32), similarity_top_k=6)
    report(engine.query(QUESTION), last_usage())
