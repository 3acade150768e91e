"""LangChain, with any retriever of yours wrapped in ours. A chunk's KV is computed when it is first retrieved."""

import time
from tempfile import TemporaryDirectory

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_pipeline import MiniLM, chain
from sample import PASSAGES, QUESTION, report

from langchain_ragcache import ChatRagCache, RagCacheRetriever
from ragcache import RagCache

yours = InMemoryVectorStore.from_texts(PASSAGES, MiniLM()).as_retriever(search_kwargs={"k": 6})  # or FAISS, BM25...

with TemporaryDirectory() as folder, RagCache(folder) as rag:
    # Without the prefix cache, which would hide the difference when the very same prompt comes twice.
    model = ChatRagCache(rag=rag, max_tokens=32, prefix_cache=False)
    pipeline = chain(RagCacheRetriever(rag=rag, retriever=yours), model)

    for _ in range(2):
        message = pipeline.invoke(QUESTION)
        report(message.text, message.response_metadata["ragcache"])
        while rag.status().kv.entries < 6:  # only so that the second answer shows the gain
            time.sleep(0.1)
