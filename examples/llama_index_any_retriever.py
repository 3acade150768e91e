"""LlamaIndex, with any retriever of yours wrapped in ours. A chunk's KV is computed when it is first retrieved."""

import time
from tempfile import TemporaryDirectory

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index_pipeline import MiniLM, last_usage
from sample import PASSAGES, QUESTION, report

from llama_index_ragcache import RagCacheLLM, RagCacheRetriever
from ragcache import RagCache

index = VectorStoreIndex.from_documents([Document(text=text) for text in PASSAGES], embed_model=MiniLM())
yours = index.as_retriever(similarity_top_k=6)  # or FAISS, BM25...

with TemporaryDirectory() as folder, RagCache(folder) as rag:
    # Without the prefix cache, which would hide the difference when the very same prompt comes twice.
    llm = RagCacheLLM(rag=rag, max_tokens=32, prefix_cache=False)
    engine = RetrieverQueryEngine.from_args(RagCacheRetriever(rag=rag, retriever=yours), llm=llm)

    for _ in range(2):
        report(engine.query(QUESTION), last_usage())
        while rag.status().kv.entries < 6:  # only so that the second answer shows the gain
            time.sleep(0.1)
