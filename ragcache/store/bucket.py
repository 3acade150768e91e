"""An object store, through obstore. It fails with OSError, in words that hold no credential."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, from_url

from ragcache.addresses import follows_environment
from ragcache.errors import InputError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

PAUSE_SECONDS = 10.0
PIECE_BYTES = 2**18
LONGEST_REQUEST = "120s"

_CAUSE = re.compile(
    r"(?<=<Code>)\w+|status code: \d+|Connection re\w+|TimedOut|dns error|Permission denied|No space left"
)
"""All that is repeated of an error: a refusal may quote the access key and the signature."""

_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}


class Listed(NamedTuple):
    size: int
    written: float


class Bucket:
    """Thread-safe. Connects on first use."""

    def __init__(self, url: str) -> None:
        self._parts = parts = urlsplit(url)
        if "@" in parts.netloc or parts.query:
            raise InputError("Keep credentials out of the shared store's URL. Set AWS_ACCESS_KEY_ID and the like.")
        if parts.scheme not in (*_ENDPOINT_VARIABLES, "file") or bool(parts.netloc) == (parts.scheme == "file"):
            raise InputError("Write the shared store as s3://bucket/prefix, gs://..., az://... or file:///folder.")
        self.url = url
        self.must_exist = False
        """For a folder that has been used before: one made anew on a bare mount point would swallow erasures."""
        self._paused_until = 0.0

    @property
    def paused(self) -> bool:
        """After a failure or a slow read, nothing should wait for the store for a while."""
        return time.monotonic() < self._paused_until

    def pause(self) -> None:
        self._paused_until = time.monotonic() + PAUSE_SECONDS

    def pieces(self, path: str) -> Iterator[memoryview]:
        """An object as it arrives. Raises FileNotFoundError if there is none."""
        with self._failures():
            yield from (memoryview(piece) for piece in self._store.get(path).stream(PIECE_BYTES))

    def get(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return b"".join(self.pieces(path))
        return None

    def __contains__(self, path: str) -> bool:
        with suppress(FileNotFoundError), self._failures():
            return bool(self._store.head(path))
        return False

    def put(self, path: str, data: bytes) -> None:
        with self._failures():  # in one request, so that a killed writer leaves no parts behind
            self._uploads.put(path, data, use_multipart=False)

    def create(self, path: str, data: bytes) -> bool:
        """False if the object exists."""
        with self._failures(), suppress(AlreadyExistsError):
            self._store.put(path, data, mode="create")
            return True
        return False

    def list(self, folder: str) -> dict[str, Listed]:
        with self._failures():
            found = (meta for page in self._store.list(folder, chunk_size=1000) for meta in page)
            return {meta["path"]: Listed(meta["size"], meta["last_modified"].timestamp()) for meta in found}

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:  # singly: obstore's bulk call stops at the first that another worker has deleted
            with suppress(FileNotFoundError), self._failures():
                self._store.delete(path)

    @cached_property
    def _store(self) -> Any:
        return self._connect(read_timeout="10s")

    @cached_property
    def _uploads(self) -> Any:
        """obstore's read timeout also runs while a body is being sent, and would end a large entry's upload."""
        return self._connect(read_timeout=LONGEST_REQUEST)

    def _connect(self, read_timeout: str) -> Any:
        if self._parts.scheme == "file":
            folder = Path(unquote(self._parts.path))
            if self.must_exist and not folder.is_dir():
                raise NotADirectoryError
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return LocalStore(folder, automatic_cleanup=True)
        options: ClientConfig = {
            "allow_http": True,
            "connect_timeout": "2s",
            "read_timeout": read_timeout,
            "timeout": LONGEST_REQUEST,
        }
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES[self._parts.scheme])), "")
        if not follows_environment(endpoint):
            # obstore ignores HTTP_PROXY only when it is given a proxy, so it gets one that applies to no host.
            options |= {"proxy_url": endpoint, "proxy_excludes": f"*,{urlsplit(endpoint).hostname}"}
        retries: RetryConfig = {"max_retries": 1, "retry_timeout": timedelta(seconds=5)}
        return from_url(self.url, client_options=options, retry_config=retries)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(f"{self.url} lacks the object or the bucket") from None
        except (BaseError, OSError, ValueError) as error:
            self.pause()
            cause = _CAUSE.search(str(error))
            raise OSError(f"{self.url} failed ({cause[0] if cause else type(error).__name__})") from None
