"""HTTP to an SGLang server: time-outs, bounded retries, and errors that name their cause."""

import json
import threading
import time
import uuid
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from typing import Any

import httpx

from ragcache.addresses import follows_environment
from ragcache.errors import BackendError, InputError
from ragcache.settings import EngineSettings
from ragcache.sglang_plugin.wire import FIELD, MARK, SGLANG_VERSION, Spec

RETRY_PAUSES = (0.2, 1.0)
CONNECT_SECONDS = 5.0
CANCEL_POLL_SECONDS = 0.05
_BUSY = (429, 502, 503)


class _Busy(BackendError):
    """The request did not start, so it can be sent again."""


class Connection:
    """Thread-safe."""

    def __init__(self, settings: EngineSettings) -> None:
        self.url = settings.backend.rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise InputError(f"Unknown backend {self.url!r}. Use 'embedded' or a URL such as http://127.0.0.1:30000.")
        if "@" in self.url:
            raise InputError("Keep credentials out of the backend's URL. Set RAGCACHE_BACKEND_API_KEY instead.")
        key = settings.backend_api_key
        try:
            self._client = httpx.Client(
                base_url=self.url,
                trust_env=follows_environment(self.url),
                headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else {},
                timeout=httpx.Timeout(settings.backend_timeout, connect=CONNECT_SECONDS),
                # SGLang closes an idle connection after five seconds; reusing one just then would fail the request.
                limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            )
        except httpx.InvalidURL as error:
            raise InputError(
                f"The backend {self.url!r} is not a URL ({error}). Write it like http://host:30000."
            ) from None

    def call(self, spec: Spec) -> dict[str, Any]:
        """Runs an operation other than `generate`, on a one-token prompt, and returns the plugin's reply."""
        *_, last = self.events(spec, [0], {"max_new_tokens": 1, "temperature": 0})
        reply = self.reply(last)
        if "error" in reply:
            raise BackendError(f"The plugin at {self.url} failed to run '{spec.operation}': {reply['error']}.")
        return reply

    def reply(self, event: dict[str, Any]) -> dict[str, Any]:
        """A server without the plugin ignores the spec, so a reply is required."""
        if not (replies := event["meta_info"].get(FIELD)) or not replies[0]:
            raise BackendError(
                f"The server at {self.url} does not run the ragcache plugin. Install ragcache-kv beside "
                f"SGLang {SGLANG_VERSION}, and start it with --radix-cache-backend ragcache."
            )
        return dict(replies[0])

    def events(
        self, spec: Spec, tokens: list[int], sampling: dict[str, Any], cancelled: threading.Event | None = None
    ) -> Generator[dict[str, Any], None, None]:
        """SGLang's stream for one request, to its finish. Closing it, or setting `cancelled`, stops the request."""
        request = {"input_ids": tokens, "sampling_params": sampling, "extra_key": MARK + spec.dumps(), "stream": True}
        for pause in (*RETRY_PAUSES, None):
            body = {"rid": uuid.uuid4().hex, **request}
            try:
                with self._aborting(str(body["rid"]), cancelled), closing(self._stream(body, cancelled)) as events:
                    yield from events
                return
            except _Busy:
                if pause is None:
                    raise
                time.sleep(pause)

    def close(self) -> None:
        self._client.close()

    def _stream(self, body: dict[str, Any], cancelled: threading.Event | None) -> Generator[dict[str, Any], None, None]:
        started = finished = False
        with self._named_failures(), self._client.stream("POST", "/generate", json=body) as response:
            if not response.is_success:
                raise self._refusal(response.status_code, response.read().decode(errors="replace"), started)
            for event in _server_sent_events(response):
                if cancelled and cancelled.is_set():
                    raise CancelledError
                finish = event.get("error") or event["meta_info"]["finish_reason"]
                if "error" in event or (finish and finish["type"] == "abort"):
                    raise self._refusal(finish.get("code") or finish.get("status_code"), finish["message"], started)
                started, finished = True, bool(finish)
                yield event
        if not finished:
            raise BackendError(
                f"The server at {self.url} ended its stream early. Check that it is SGLang, and its log."
            )

    @contextmanager
    def _aborting(self, name: str, cancelled: threading.Event | None) -> Iterator[None]:
        """A reader that waits for its first token cannot notice `cancelled`, so a thread tells the server."""
        ended = threading.Event()

        def watch(signal: threading.Event) -> None:
            while not ended.wait(CANCEL_POLL_SECONDS):
                if signal.is_set():
                    with suppress(httpx.HTTPError):
                        self._client.post("/abort_request", json={"rid": name})

        if cancelled:
            threading.Thread(target=watch, args=(cancelled,), daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    @contextmanager
    def _named_failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise _Busy(
                f"Cannot reach SGLang at {self.url} ({error}). Start it, or correct the backend's URL."
            ) from error
        except httpx.TimeoutException as error:
            raise BackendError(
                f"SGLang at {self.url} did not answer in time. Raise backend_timeout if it is busy."
            ) from error
        except httpx.HTTPError as error:
            raise BackendError(f"The connection to SGLang at {self.url} broke ({error}). Check its log.") from error
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise BackendError(f"The server at {self.url} does not answer as SGLang does. Correct the URL.") from error

    def _refusal(self, status: int | None, detail: str, started: bool) -> BackendError:
        if status in (401, 403):
            return BackendError(f"SGLang at {self.url} refused the API key. Set RAGCACHE_BACKEND_API_KEY to its key.")
        if status in (404, 405, 501):
            return BackendError(f"The server at {self.url} is not SGLang: it has no /generate. Correct the URL.")
        kind = _Busy if status in _BUSY and not started else BackendError
        return kind(f"SGLang at {self.url} ended the request (status {status}): {' '.join(detail.split())[:300]}")


def new_tokens(event: dict[str, Any], seen: int) -> list[int]:
    """An event holds all tokens so far or only the new ones, as the server was started.

    In the first case the list is serialised later than the count, and may have grown past it.
    """
    total = event["meta_info"]["completion_tokens"]
    return list(event["output_ids"][:total][seen - total :]) if total > seen else []


def _server_sent_events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    # Not `iter_lines`, which also splits at the line separators that Unicode has and JSON leaves unescaped.
    pending = b""
    for data in response.iter_bytes():
        *lines, pending = (pending + data).split(b"\n")
        yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
