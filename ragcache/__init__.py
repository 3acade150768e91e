"""RAG that answers sooner: each chunk's KV cache is computed at ingest and fused at query time."""

from typing import TYPE_CHECKING, Any

from ragcache.errors import BackendError, InputError, LockedError, RagCacheError, StorageError, UnfusableModelError
from ragcache.knowledge.records import Changes, Document, Section
from ragcache.records import Answer, Hit, Usage

if TYPE_CHECKING:
    from ragcache.api import RagCache
    from ragcache.remote import RemoteRagCache

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "BackendError",
    "Changes",
    "Document",
    "Hit",
    "InputError",
    "LockedError",
    "RagCache",
    "RagCacheError",
    "RemoteRagCache",
    "Section",
    "StorageError",
    "UnfusableModelError",
    "Usage",
]


def __getattr__(name: str) -> Any:
    # The SGLang plugin imports this package where the client's dependencies are not installed.
    if name == "RagCache":
        from ragcache.api import RagCache

        return RagCache
    if name == "RemoteRagCache":
        from ragcache.remote import RemoteRagCache

        return RemoteRagCache
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
