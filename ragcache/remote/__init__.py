"""A knowledge base that another process has open, reached over HTTP."""

from ragcache.remote.client import RemoteRagCache
from ragcache.remote.discovery import find_owner

__all__ = ["RemoteRagCache", "find_owner"]
