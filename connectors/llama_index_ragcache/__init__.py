"""ragcache for LlamaIndex: an LLM that reuses stored KV, and a retriever that feeds it."""

try:
    import llama_index.core  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("llama_index_ragcache needs LlamaIndex: pip install 'ragcache-kv[llama-index]'") from error

from llama_index_ragcache.llm import RagCacheLLM
from llama_index_ragcache.retriever import RagCacheRetriever

__all__ = ["RagCacheLLM", "RagCacheRetriever"]
