"""The SGLang backend: KV is computed, kept and fused on the server."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection, Generator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ragcache.backends.base import Identity, Request
from ragcache.backends.sglang.connection import Connection, new_tokens
from ragcache.errors import BackendError, InputError
from ragcache.fusion.plan import Framing, Recipe, Reuse
from ragcache.lazy import once
from ragcache.sequences import shared_length
from ragcache.settings import EngineSettings
from ragcache.sglang_plugin.wire import Spec
from ragcache.store.keys import Key, setup_id

if TYPE_CHECKING:
    from ragcache.checkpoint import Checkpoint

MAX_REQUESTS = 256
SPANS_PER_CALL = 10_000
PUBLISH_SECONDS = 5.0
MIN_OPENING_TOKENS = 16


class SGLangBackend:
    """Connects on first use, and checks then that the server has the plugin and serves this model."""

    def __init__(self, tenant: str, settings: EngineSettings) -> None:
        self._tenant, self._model = tenant, settings.model
        self._wants_shared = bool(settings.shared_store)
        self._workers: list[str] = []
        self._connection = Connection(settings)
        self.executor: Executor = ThreadPoolExecutor(MAX_REQUESTS, "ragcache-request")
        self._last_opening: list[int] = []
        self._sent_opening: list[int] = []

    @once
    def _server(self) -> dict[str, Any]:
        reply = self._connection.call(Spec("info", self._tenant))
        if self._wants_shared and not reply["result"]["shared"]:
            raise BackendError(
                f"SGLang at {self._connection.url} has no shared store. Set RAGCACHE_SHARED_STORE there."
            )
        return dict(reply | reply["result"])

    @once
    def checkpoint(self) -> Checkpoint:
        from ragcache.checkpoint import Checkpoint

        served, url = self._server["model"], self._connection.url
        if not self._model and served.startswith(("/", ".")) and not Path(served).is_dir():
            raise InputError(f"SGLang at {url} serves its own folder {served}. Pass model= a name or copy of it.")
        checkpoint = Checkpoint(self._model or served)
        both_named = not (Path(checkpoint.name).is_dir() or served.startswith(("/", ".")))
        if setup_id(checkpoint.folder) != self._server["setup"] or (
            both_named and served.lower() != checkpoint.name.lower()
        ):
            raise BackendError(
                f"SGLang at {url} serves another model, {served}, or another revision than {checkpoint.name}. "
                "Serve that model, or switch the knowledge base to the server's."
            )
        return checkpoint

    @once
    def identity(self) -> Identity:
        return Identity(**{name: self._server[name] for name in Identity.__dataclass_fields__})

    def warm_up(self, recipe: Recipe | None) -> None:
        _ = self.checkpoint

    def lacking(self, keys: Sequence[Key]) -> list[Key]:
        contents = set(self._call("lacking", keys=list(keys))["result"]) if keys else set()
        return [key for key in keys if key.content in contents]

    def encode(self, framing: Framing, chunks: Mapping[str, Sequence[int]]) -> None:
        self._check(self._call("encode", framing=framing, chunks={span: list(ids) for span, ids in chunks.items()}))
        self._call("lacking")  # answered once the entries are written

    def publish(self, keys: Sequence[Key]) -> None:
        """Behind a router, the worker that is asked may not be the one that is uploading."""
        deadline = time.monotonic() + PUBLISH_SECONDS
        while self._server["shared"] and self.lacking(keys) and time.monotonic() < deadline:
            time.sleep(PUBLISH_SECONDS / 50)

    def generate(self, request: Request, cancelled: threading.Event) -> Generator[Reuse | int, None, None]:
        options = request.options
        sampling = {
            "max_new_tokens": options.max_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "top_k": options.top_k or -1,
            "sampling_seed": options.seed,
            "stop_token_ids": sorted(self.checkpoint.end_tokens),
        }
        spec = Spec("generate", self._tenant, plan=request.plan, prefix_cache=options.prefix_cache)
        reuse, count = None, 0
        try:
            with closing(self._connection.events(spec, request.tokens, sampling, cancelled)) as events:
                for event in events:
                    if reuse is None:
                        reply = self._check(self._connection.reply(event))
                        reuse = Reuse(**reply.get("reuse", {}) | {"fallback": reply.get("error")})
                        yield reuse
                    new = new_tokens(event, count)
                    count += len(new)
                    yield from new
        finally:
            if reuse and reuse.placed and options.prefix_cache:
                self._cache_opening(request.tokens[: reuse.placed[0][0]], reuse.prefix)

    def held(self) -> dict[str, int]:
        return dict(self._call("held")["result"])

    def drop(self, spans: Collection[str]) -> None:
        self._call_on_spans("drop", list(spans))

    def pin(self, spans: Collection[str], until: float) -> None:
        self._call_on_spans("pin", list(spans), until=math.ceil(until))

    def room(self) -> int:
        return int(self._call("info")["result"]["room"])

    def figures(self) -> dict[str, dict[str, int]]:
        return dict(self._call("info")["result"]["figures"])

    def close(self) -> None:
        self.executor.shutdown()
        self._connection.close()

    def _call(self, operation: str, **fields: Any) -> dict[str, Any]:
        reply = self._connection.call(Spec(operation, self._tenant, **fields))
        self._note_worker(reply["worker"])
        return reply

    def _call_on_spans(self, operation: str, spans: list[str], **fields: Any) -> None:
        for start in range(0, max(1, len(spans)), SPANS_PER_CALL):
            self._call(operation, spans=spans[start : start + SPANS_PER_CALL], **fields)

    def _note_worker(self, worker: str) -> None:
        """A worker that answers again after another did is no restart. Only a shared store carries erasures to both."""
        if worker in self._workers[:-1] and not self._server["shared"]:
            raise BackendError(
                f"{self._connection.url} leads to several SGLang workers. Give them one RAGCACHE_SHARED_STORE, "
                "or erased documents would stay on some."
            )
        if worker not in self._workers:
            self._workers.append(worker)

    def _check(self, reply: dict[str, Any]) -> dict[str, Any]:
        self._note_worker(reply["worker"])
        if reply["fingerprint"] != self.identity.fingerprint:
            raise BackendError(
                f"SGLang at {self._connection.url} has been restarted with another model or dtype. "
                "Open the knowledge base again."
            )
        return reply

    def _cache_opening(self, opening: list[int], cached: int) -> None:
        """A fused request leaves nothing in the radix cache, so an opening that recurs is sent as an exact one."""
        previous, self._last_opening = self._last_opening, opening
        shared = opening[: shared_length(previous, opening)]
        # A hit that is short only by the last, partial page would not grow by sending the same tokens again.
        if len(shared) - cached >= MIN_OPENING_TOKENS and not (cached and shared == self._sent_opening):
            self._sent_opening = shared
            events = self._connection.events(Spec("generate", self._tenant), shared, {"max_new_tokens": 1})
            with suppress(RuntimeError):  # closing
                self.executor.submit(list, events)
