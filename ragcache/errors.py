"""Errors that users see. Each message is one line that says what to do."""


class RagCacheError(Exception):
    """Base of every error that ragcache raises on purpose."""


class InputError(RagCacheError, ValueError):
    """The call cannot work as it was made: a bad option, an over-long prompt, an empty knowledge base."""


class UnfusableModelError(InputError):
    """Stored KV cannot be fused for this model or this prompt. The `exact` policy still serves it."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(f"Stored KV cannot be fused for {model}: {reason}. Use policy 'exact' or another model.")


class BackendError(RagCacheError):
    """A service that ragcache depends on is unreachable, refuses the request, or is not the one expected."""


class LockedError(InputError):
    """The knowledge base's folder is open elsewhere. A folder has one owner at a time."""


class StorageError(RagCacheError):
    """The knowledge base's folder cannot be read or written, as when its disk is full."""
