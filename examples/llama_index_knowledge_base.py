"""LlamaIndex, with ragcache's knowledge base as the retriever."""

from tempfile import TemporaryDirectory

from llama_index.core import Document
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index_pipeline import last_usage
from sample import PASSAGES, QUESTION, report

from llama_index_ragcache import RagCacheLLM, RagCacheRetriever
from ragcache import RagCache

with TemporaryDirectory() as folder, RagCache(folder) as rag:
    retriever = RagCacheRetriever(rag=rag, k=6)
    retriever.insert_nodes([Document(text=passage) for passage in PASSAGES])

    engine = RetrieverQueryEngine.from_args(retriever, llm=RagCacheLLM(rag=rag, max_tokens=32))
    report(engine.query(QUESTION), last_usage())
