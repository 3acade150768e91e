"""The exact prefix cache: KV that a full prefill would give too."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ragcache.sequences import shared_length

if TYPE_CHECKING:
    from torch import Tensor

MAX_PREFIXES = 64


@dataclass(frozen=True, eq=False)
class _Prefix:
    tokens: list[int]
    kv: Tensor

    def shared_with(self, tokens: list[int]) -> int:
        return shared_length(self.tokens, tokens)


class PrefixCache:
    """Thread-safe. KV is [layers, 2, heads, tokens, dim]. The least recently used leave first."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.epoch = 0
        self._lock = threading.Lock()
        self._prefixes: list[_Prefix] = []

    def longest(self, tokens: list[int]) -> Tensor | None:
        """KV for as many leading tokens as any prefix shares."""
        with self._lock:
            # Of equals, the shortest is used and kept, so that a system prompt outlasts the prompts that held it.
            best = max(self._prefixes, key=lambda held: (held.shared_with(tokens), -len(held.tokens)), default=None)
            if best is None:
                return None
            self._prefixes.remove(best)
            self._prefixes.append(best)
            return best.kv[:, :, :, : best.shared_with(tokens)]

    def add(self, tokens: list[int], kv: Tensor, epoch: int) -> None:
        """Copies what fits of `kv`, unless the cache was cleared since `epoch`, when the request began."""
        tokens = tokens[: self.budget // kv[:, :, :, :1].nbytes]
        kv = kv[:, :, :, : len(tokens)]
        with self._lock:
            shared = {held: held.shared_with(tokens) for held in self._prefixes}
            if epoch != self.epoch or len(tokens) in (0, *shared.values()):
                return
            kept = [held for held in self._prefixes if shared[held] < len(held.tokens)]
            while len(kept) >= MAX_PREFIXES or sum(held.kv.nbytes for held in kept) + kv.nbytes > self.budget:
                del kept[0]
            del shared
            self._prefixes = kept
            kept.append(_Prefix(tokens, kv.clone()))

    def clear(self) -> None:
        with self._lock:
            self.epoch += 1
            self._prefixes = []
