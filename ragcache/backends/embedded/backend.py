"""The embedded backend's face: one thread that owns the model, and a queue in front of it."""

from __future__ import annotations

import threading
from collections.abc import Collection, Generator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ragcache.backends.base import Identity, Request
from ragcache.backends.embedded.prefixes import PrefixCache
from ragcache.fusion.plan import Framing, Recipe, Reuse
from ragcache.lazy import once
from ragcache.settings import DEFAULT_MODEL, EngineSettings
from ragcache.store.keys import Key, fingerprint
from ragcache.store.tiers import Store, StoreSettings, open_store
from ragcache.threads import on_brief_thread

if TYPE_CHECKING:
    from ragcache.backends.embedded.runner import Runner
    from ragcache.checkpoint import Checkpoint

PREFIX_SHARE = 0.25
"""The part of the memory budget that goes to exact prefixes."""


class EmbeddedBackend:
    """Each part is loaded when it is first needed, so that listing and erasing never import torch."""

    def __init__(self, folder: Path, tenant: str, settings: EngineSettings) -> None:
        self._folder, self._tenant, self._settings = folder, tenant, settings
        self.executor: Executor = ThreadPoolExecutor(1, "ragcache-model")
        self._encoding = threading.Lock()
        self._prefixes = PrefixCache(int(settings.memory_budget * PREFIX_SHARE))

    @once
    def checkpoint(self) -> Checkpoint:
        from ragcache.checkpoint import Checkpoint

        return Checkpoint(self._settings.model or DEFAULT_MODEL)

    @once
    def identity(self) -> Identity:
        from ragcache.backends.embedded.hardware import choose_hardware

        checkpoint = self.checkpoint
        device, dtype = choose_hardware(self._settings)
        return Identity(
            weights=checkpoint.weights_id,
            fingerprint=fingerprint(checkpoint.folder, checkpoint.weights_id, dtype, self._settings.kv_codec),
            number_bytes=dtype.itemsize,
            window=checkpoint.window,
            batch_tokens=1024 if device.type == "cpu" else 8192,
        )

    @once
    def store(self) -> Store:
        memory = self._settings.memory_budget - self._prefixes.budget
        others = self._settings.model_dump(include=set(StoreSettings.__dataclass_fields__) - {"memory_budget"})
        store = open_store(self._folder / "kv", StoreSettings(memory, **others))
        store.on_erasure = self._forget_prompts
        return store

    @once
    def runner(self) -> Runner:
        from ragcache.backends.embedded.hardware import choose_hardware
        from ragcache.backends.embedded.runner import Runner

        device, dtype = choose_hardware(self._settings)
        if device.type == "cuda":
            self.store.attach(device, self._settings.device_budget)
        return Runner(self.checkpoint, device, dtype, self.store, self._prefixes)

    def warm_up(self, recipe: Recipe | None) -> None:
        self.executor.submit(lambda: self.runner.warm_up(recipe)).result()

    def lacking(self, keys: Sequence[Key]) -> list[Key]:
        return self.store.lacking(keys)

    def encode(self, framing: Framing, chunks: Mapping[str, Sequence[int]]) -> None:
        derive = partial(Key.derive, self.identity.fingerprint, self._tenant)
        keyed = {derive(span, framing.lead_in, tokens): tokens for span, tokens in chunks.items()}
        with self._encoding:  # another thread may have been computing the same
            if wanted := {key: tokens for key, tokens in keyed.items() if key not in self.store}:
                entries = self.executor.submit(lambda: self.runner.encode(framing, list(wanted.values()))).result()
                for key, entry in zip(wanted, entries, strict=True):
                    on_brief_thread(partial(self.store.put, key, entry))

    def publish(self, keys: Sequence[Key]) -> None:
        self.store.sync()

    def generate(self, request: Request, cancelled: threading.Event) -> Generator[Reuse | int, None, None]:
        return self.runner.generate(request, cancelled)

    def held(self) -> dict[str, int]:
        return self.store.held(self._tenant)

    def drop(self, spans: Collection[str]) -> None:
        self.store.drop(self._tenant, spans)

    def pin(self, spans: Collection[str], until: float) -> None:
        self.store.pin(self._tenant, spans, until)

    def room(self) -> int:
        return self.store.room()

    def figures(self) -> dict[str, dict[str, int]]:
        return self.store.figures()

    def close(self) -> None:
        self.executor.shutdown()
        self._prefixes.clear()
        if once.done(self, "store"):
            self.store.close()
        vars(self).pop("runner", None)

    def _forget_prompts(self) -> None:
        self._prefixes.clear()
        if once.done(self, "runner"):
            with suppress(RuntimeError):  # closing
                self.executor.submit(self.runner.wipe)
