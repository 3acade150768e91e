"""The store's side of the plugin. All disk work runs on threads of its own, never on the scheduler's."""

import logging
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch

from ragcache.fusion.drift import TERMS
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


def _work_alone() -> None:
    """Once a second thread has an OpenMP team, the scheduler's team sleeps between operations, and slows."""
    torch.get_num_threads()  # PyTorch's first use on a thread would undo the setting
    torch.set_num_threads(1)


class Service:
    def __init__(self, model: SGLangModel, store: Store, info: dict[str, Any]) -> None:
        self.model, self.info, self.store = model, info, store
        batch_tokens = 1024 if model.device.type == "cpu" else model.max_rows // 2
        sizes = model.vocabulary, model.layers, TERMS * model.token_numbers, model.window
        self.limits = Limits(*sizes, batch_tokens, frozenset(SELECTORS))
        self._encoder = lru_cache(1)(partial(Encoder, model))
        self.worker = uuid.uuid4().hex
        self._exporting: set[Key] = set()
        self._reader = ThreadPoolExecutor(8, "ragcache-read", _work_alone)
        # One thread, so that a listing or an erasure comes after every write that was asked for before it.
        self._writer = ThreadPoolExecutor(1, "ragcache-write", _work_alone)

    def begin(self, spec: Spec) -> Future[Any]:
        """Starts what must be finished before the request runs: a plan's entries, or another operation's result."""
        store = self.store
        match spec.operation:
            case "generate" if spec.plan:
                return self._reader.submit(store.load, [span.key for span in spec.plan.spans], spec.plan.stored_tokens)
            case "lacking":
                return self._writer.submit(lambda: [key.content for key in store.lacking(spec.keys)])
            case "held":
                return self._writer.submit(store.held, spec.tenant)
            case "info":
                return self._writer.submit(lambda: {"room": store.room(), "figures": store.figures(), **self.info})
            case "drop":
                return self._writer.submit(store.drop, spec.tenant, spec.spans)
            case "pin":
                return self._writer.submit(store.pin, spec.tenant, spec.spans, spec.until)
        nothing: Future[Any] = Future()
        nothing.set_result({})
        return nothing

    def encode(self, spec: Spec) -> None:
        """Computes entries on the calling thread, in a pass that touches neither the KV pool nor the radix cache."""
        assert spec.framing
        # A key comes from the tokens that are run, so no client can put other KV under it.
        derive = partial(Key.derive, self.info["fingerprint"], spec.tenant)
        chunks = {derive(span, spec.framing.lead_in, tokens): tokens for span, tokens in spec.chunks.items()}
        absent = {key for key in chunks if key not in self._exporting and not self.store.in_memory(key)}
        absent = absent.union(*self.model.poll_ranks(absent))
        if keys := [key for key in chunks if key in absent]:
            entries = self._encoder(spec.framing).encode([chunks[key] for key in keys])
            computed = torch.get_device_module(self.model.device).Event()
            computed.record()
            self._exporting.update(keys)
            self._writer.submit(self._export, keys, entries, computed)

    def _export(self, keys: list[Key], entries: list[Entry], computed: Any) -> None:
        try:
            computed.synchronize()
            for key, entry in zip(keys, entries, strict=True):
                self.store.put(key, entry.on_host())
        except Exception:
            logger.exception("ragcache: KV was not stored")
        finally:
            self._exporting.difference_update(keys)
