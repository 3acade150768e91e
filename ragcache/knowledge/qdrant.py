"""The connection to Qdrant: a server, a local folder, or a client that the caller made."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from qdrant_client import QdrantClient, models
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ApiException, UnexpectedResponse
from qdrant_client.local.qdrant_local import QdrantLocal

from ragcache.addresses import follows_environment
from ragcache.errors import BackendError, InputError, LockedError, StorageError

_SERVER_PAGE = 512
_TIMEOUT_SECONDS = 60
_local_locks: WeakKeyDictionary[QdrantClient, threading.RLock] = WeakKeyDictionary()


class Qdrant:
    """Makes a client safe to share between threads, and turns its failures into one-line errors."""

    def __init__(self, client: QdrantClient, *, borrowed: bool, exclusive: bool = False) -> None:
        self._client = client
        self._borrowed = borrowed
        self.exclusive = exclusive
        """Nobody else can write while this is open."""
        self.local = isinstance(client._client, QdrantLocal)
        self._lock: AbstractContextManager[Any] = (
            _local_locks.setdefault(client, threading.RLock()) if self.local else nullcontext()
        )

    @classmethod
    def at_url(cls, url: str, api_key: str | None) -> "Qdrant":
        try:
            client = QdrantClient(
                url=url,
                api_key=api_key,
                timeout=_TIMEOUT_SECONDS,
                check_compatibility=False,
                trust_env=follows_environment(url),
            )
        except ValueError as error:
            raise InputError(f"{url} is not a Qdrant URL: write it like http://localhost:6333.") from error
        return cls(client, borrowed=False)

    @classmethod
    def in_folder(cls, path: Path) -> "Qdrant":
        meta = path / "meta.json"
        if meta.is_file() and not meta.stat().st_size:  # its creation was cut short, before any collection existed
            meta.unlink()
        try:
            client = QdrantClient(path=str(path), force_disable_check_same_thread=True)
        except RuntimeError as error:
            raise LockedError(f"{path} is open in another program: close it there, or use a Qdrant server.") from error
        return cls(client, borrowed=False, exclusive=True)

    @contextmanager
    def session(self) -> Iterator[QdrantClient]:
        """The client. In local mode, which is not thread-safe, one thread has it at a time."""
        try:
            with self._lock:
                yield self._client
        except UnexpectedResponse as error:
            reply = " ".join(error.content.decode(errors="replace").split())[:300]
            advice = "Check RAGCACHE_QDRANT_API_KEY" if error.status_code in (401, 403) else "Check the server"
            raise BackendError(f"Qdrant answered {error.status_code}: {reply}. {advice}.") from error
        except (ApiException, QdrantException) as error:
            reason = str(error).partition("\n")[0]
            raise BackendError(f"Qdrant did not answer ({reason}): check its URL and that it runs.") from error
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"Qdrant's folder cannot be written ({error}): free some space and retry.") from error

    def scroll(
        self, collection: str, fields: list[str] | models.PayloadSelectorExclude, where: models.Filter | None = None
    ) -> Iterator[models.Record]:
        """Every matching point, without vectors. It raises rather than end early."""
        page = 2**62 if self.local else _SERVER_PAGE  # local mode sorts the whole collection for each page
        offset = None
        while True:
            with self.session() as client:
                points, offset = client.scroll(collection, where, limit=page, offset=offset, with_payload=fields)
            yield from points
            if offset is None:
                return

    def erase_overwritten(self, collection: str) -> None:
        """Have local mode zero what it deletes or replaces from now on, so that no text lingers in its files."""
        with self.session() as client:
            if isinstance(local := client._client, QdrantLocal) and (file := local._get_collection(collection).storage):
                file.storage.execute("PRAGMA secure_delete = ON")

    def delete(self, collection: str, points: list[str] | models.Filter) -> None:
        self.erase_overwritten(collection)
        with self.session() as client:
            client.delete(collection, points if isinstance(points, models.Filter) else list(points))

    def close(self) -> None:
        if not self._borrowed:
            with self.session() as client:
                client.close()
