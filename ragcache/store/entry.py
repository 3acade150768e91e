"""One chunk's stored KV. Keys are unrotated, so an entry has no position."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ragcache.store.keys import Key

if TYPE_CHECKING:
    from torch import Tensor

ANCHOR_SHARE = 0.125


class DamagedEntryError(Exception):
    """An entry's bytes are not the ones that were written."""

    def __init__(self, key: Key, reason: object) -> None:
        super().__init__(f"{key}: {reason}")
        self.key = key


class Anchors(NamedTuple):
    """Each layer's most-attended tokens: `offsets` [layers, anchors], and `kv` [layers, 2, heads, anchors, dim]."""

    offsets: Tensor
    kv: Tensor


class Source(Protocol):
    """An entry in any tier. Reading may raise DamagedEntryError. Callers must not write to what they get."""

    @property
    def tokens(self) -> list[int]: ...

    @property
    def resident(self) -> bool:
        """Whether layers cost no I/O. Does not change."""

    def layers(self, which: slice) -> Tensor:
        """[layers, 2, heads, tokens, dim], keys before values."""

    def anchors(self) -> Anchors: ...

    def whole(self) -> Entry: ...


@dataclass(frozen=True)
class Entry:
    """An entry in memory. `kv` is [layers, 2, heads, tokens, dim], so that a run of layers is one block."""

    tokens: list[int]
    kv: Tensor
    anchor_offsets: Tensor

    resident = True

    @cached_property
    def nbytes(self) -> int:
        # PyTorch hands out pinned memory in powers of two.
        kv = 1 << (self.kv.nbytes - 1).bit_length() if self.kv.is_pinned() else self.kv.nbytes
        return kv + self.anchor_offsets.nbytes

    def layers(self, which: slice) -> Tensor:
        return self.kv[which]

    def anchors(self) -> Anchors:
        index = self.anchor_offsets[:, None, None, :, None].to(self.kv.device)
        return Anchors(self.anchor_offsets, self.kv.take_along_dim(index, 3))

    def whole(self) -> Entry:
        return self

    def on_host(self) -> Entry:
        return Entry(self.tokens, self.kv.cpu(), self.anchor_offsets.cpu())
