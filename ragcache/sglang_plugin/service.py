"""The store's side of the plugin. All disk work runs on threads of its own, never on the scheduler's."""

import logging
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch

from ragcache.fusion.encode import Encoder
from ragcache.fusion.selectors import SELECTORS
from ragcache.sglang_plugin.adapter import SGLangModel
from ragcache.sglang_plugin.wire import Limits, Spec
from ragcache.store.entry import Entry
from ragcache.store.keys import Key
from ragcache.store.tiers import Store

logger = logging.getLogger(__name__)

JOB = "ragcache job"
"""Where in `custom_params` a request carries its `Job`."""


@dataclass
class Job:
    """What the plugin knows about one request, from its arrival to its end."""

    spec: Spec | None
    reply: dict[str, Any] = field(default_factory=dict)
    entries: dict[Key, Entry] = field(default_factory=dict)
    prefix: int = 0
    """Where the exact KV ended when prefill rounds began to be skipped."""
    resume_at: int | None = None
    """Where the next prefill round begins, if those before it were skipped."""

    def fail(self, cause: BaseException | str) -> None:
        """From here on the request is an ordinary one, and its reply says why."""
        self.spec, self.entries = None, {}
        self.reply["error"] = " ".join(str(cause).split())[:300] or type(cause).__name__


class Service:
    def __init__(self, model: SGLangModel, store: Store, info: dict[str, Any]) -> None:
        self.model, self.info, self._store = model, info, store
        batch_tokens = 1024 if model.device.type == "cpu" else model.max_rows // 2
        sizes = model.vocabulary, model.layers, model.token_numbers, model.window
        self.limits = Limits(*sizes, batch_tokens, frozenset(SELECTORS))
        self._encoder = lru_cache(1)(partial(Encoder, model))
        self._epochs: Counter[str] = Counter()
        self._reader = ThreadPoolExecutor(2, "ragcache-read")
        # One thread, so that a listing or an erasure comes after every write that was asked for before it.
        self._writer = ThreadPoolExecutor(1, "ragcache-write")

    def salt(self, tenant: str) -> str:
        """Keeps tenants apart in the radix cache. It changes with each erasure."""
        return f"ragcache {tenant} {self._epochs[tenant]}"

    def begin(self, spec: Spec) -> Future[Any] | None:
        """Starts what must be finished before the request runs: a plan's entries, or another operation's result."""
        store = self._store
        match spec.operation:
            case "generate" if spec.plan:
                return self._reader.submit(store.load, [span.key for span in spec.plan.spans])
            case "lacking":
                return self._writer.submit(lambda: [key.content for key in spec.keys if key not in store])
            case "held":
                return self._writer.submit(store.held, spec.tenant)
            case "info":
                return self._writer.submit(lambda: {"room": store.disk.room(), "figures": store.figures(), **self.info})
            case "drop":
                self._epochs[spec.tenant] += 1
                return self._writer.submit(store.drop, spec.tenant, spec.spans)
        return None

    def encode(self, spec: Spec) -> None:
        """Computes entries on the calling thread, in a pass that touches neither the KV pool nor the radix cache."""
        assert spec.framing
        entries = self._encoder(spec.framing).encode(list(spec.chunks.values()))
        computed = torch.get_device_module(self.model.device).Event()
        computed.record()
        self._writer.submit(self._export, spec, entries, computed)

    def _export(self, spec: Spec, entries: list[Entry], computed: Any) -> None:
        assert spec.framing
        try:
            computed.synchronize()
            for span, entry in zip(spec.chunks, entries, strict=True):
                # The key comes from the tokens that were run, so no client can put other KV under it.
                key = Key.derive(self.info["fingerprint"], spec.tenant, span, spec.framing.lead_in, entry.tokens)
                self._store.put(key, entry.on_host(), to_disk=self.model.rank == 0)
        except Exception:
            logger.exception("ragcache: KV was not stored")
