"""HTTP to a ragcache server. Its errors are raised again as the same classes."""

import dataclasses
import json
import os
import time
from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any

import httpx

from ragcache import errors
from ragcache.addresses import follows_environment
from ragcache.errors import BackendError, InputError, RagCacheError
from ragcache.remote import door

CONNECT_SECONDS = 5.0
BUSY_SECONDS = 300.0
"""How long a call waits for a place in the server's queue."""
_BUSY_PAUSE = 0.5


def encode(value: Any) -> bytes:
    try:
        # A lone surrogate becomes its JSON escape, so the server cleans it as a local call would.
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain).encode(errors="backslashreplace")
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A server takes only JSON values and dates: {error}.") from error


def _plain(value: Any) -> Any:
    match value:
        case date():
            return value.isoformat()
        case Mapping():
            return dict(value)
        case Set():
            return list(value)
        case _ if dataclasses.is_dataclass(value):
            return vars(value)
    raise TypeError(f"this call has a {type(value).__name__}")


class Connection:
    """Thread-safe. `place` is a URL, or the folder of a running owner."""

    def __init__(self, place: str | Path, api_key: str | None) -> None:
        self.place, self._opened = place, ExitStack()
        # The server closes an idle connection after five seconds; reusing one just then would fail the call.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        route: dict[str, Any]
        if isinstance(place, Path):
            address = self._opened.enter_context(door.address(place))
            url, route = "http://localhost", {"transport": httpx.HTTPTransport(uds=address, limits=limits)}
        elif "@" in place:
            raise InputError("Keep credentials out of the server's URL: set RAGCACHE_API_KEY instead.")
        else:
            key = (api_key or os.environ.get("RAGCACHE_API_KEY", "")).strip()
            url, route = place, {"headers": {"Authorization": f"Bearer {key}".encode()} if key else {}}
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        try:
            client = httpx.Client(
                base_url=url, timeout=timeout, limits=limits, trust_env=follows_environment(url), **route
            )
        except httpx.InvalidURL as error:
            raise InputError(f"{place} is not a URL ({error}): write it like http://127.0.0.1:8000.") from None
        self._client = self._opened.enter_context(client)

    def get(self, path: str, **query: Any) -> Any:
        return self._read(self._send("GET", path, params={name: v for name, v in query.items() if v is not None}))

    def post(self, path: str, **body: Any) -> Any:
        return self._read(self._send("POST", path, content=encode(body)))

    def stream(self, path: str, **body: Any) -> httpx.Response:
        """The caller closes the response. Its connection serves no later call, so it may be shut at any time."""
        return self._send("POST", path, {"Connection": "close"}, content=encode(body | {"stream": True}))

    def events(self, response: httpx.Response) -> Iterator[dict[str, Any]]:
        """Read it only up to the final event: to ask for more is taken as a broken connection."""
        with self._failures():
            for line in response.iter_lines():  # the server escapes all but ASCII, so no line is split wrongly
                if line.startswith("data: "):
                    if "error" in (event := json.loads(line[6:])):
                        raise _raised(event["error"])
                    yield event
        raise BackendError(f"The server at {self.place} ended its reply early: check its log.")

    def close(self) -> None:
        self._opened.close()

    def _send(self, method: str, path: str, headers: dict[str, str] | None = None, **parts: Any) -> httpx.Response:
        if self._client.is_closed:
            raise InputError(f"The connection to {self.place} has been closed: open a new one.")
        headers = {"Content-Type": "application/json", **(headers or {})}
        deadline = time.monotonic() + BUSY_SECONDS
        with self._failures():
            while True:
                request = self._client.build_request(method, f"/v1/{path}", headers=headers, **parts)
                response = self._client.send(request, stream=True)
                if response.is_success:
                    return response
                response.read()
                if response.status_code != 429 or time.monotonic() > deadline:
                    raise self._refusal(response)
                time.sleep(_BUSY_PAUSE)

    def _read(self, response: httpx.Response) -> Any:
        with self._failures():
            return json.loads(response.read())

    def _refusal(self, response: httpx.Response) -> RagCacheError:
        if response.status_code == 413:
            return InputError("The call is larger than the server takes: send less at a time.")
        with suppress(ValueError, KeyError, TypeError):
            return _raised(response.json()["error"])
        return BackendError(f"{self.place} answered {response.status_code}, and not as ragcache does: check the URL.")

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, json.JSONDecodeError) as error:
            raise BackendError(f"No ragcache server answers at {self.place} ({error}): check that it runs.") from error


class NotFoundError(InputError):
    """The server has no such document."""


def _raised(error: dict[str, str]) -> RagCacheError:
    kinds = {**vars(errors), "NotFoundError": NotFoundError}
    kind: Any = kinds.get(error["code"])
    kind = kind if isinstance(kind, type) and issubclass(kind, RagCacheError) else BackendError
    raised: RagCacheError = kind.__new__(kind, error["message"])  # `__init__` may word a message of its own
    return raised
