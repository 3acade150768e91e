"""ragcache for LangChain: a chat model that reuses stored KV, and a retriever that feeds it."""

try:
    import langchain_core  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("langchain_ragcache needs LangChain: pip install 'ragcache-kv[langchain]'") from error

from langchain_ragcache.chat import ChatRagCache
from langchain_ragcache.retriever import RagCacheRetriever

__all__ = ["ChatRagCache", "RagCacheRetriever"]
