"""One chunk's stored KV. Keys are unrotated, so an entry has no position."""

from __future__ import annotations

from dataclasses import dataclass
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
    """Each layer's most-attended tokens: `offsets` [layers, anchors], and KV [layers, heads, anchors, dim]."""

    offsets: Tensor
    keys: Tensor
    values: Tensor


class Source(Protocol):
    """An entry in any tier. Reading may raise DamagedEntryError. Callers must not write to what they get."""

    @property
    def tokens(self) -> list[int]: ...

    @property
    def resident(self) -> bool:
        """Whether layers cost no I/O. Does not change."""

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """Keys and values, each [heads, tokens, dim]."""

    def anchors(self) -> Anchors: ...

    def whole(self) -> Entry: ...


@dataclass(frozen=True)
class Entry:
    """An entry in memory: `keys` and `values` are [layers, heads, tokens, dim]."""

    tokens: list[int]
    keys: Tensor
    values: Tensor
    anchor_offsets: Tensor

    resident = True

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes + self.anchor_offsets.nbytes

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        return self.keys[index], self.values[index]

    def anchors(self) -> Anchors:
        _, heads, _, dim = self.keys.shape
        index = self.anchor_offsets[:, None, :, None].expand(-1, heads, -1, dim)
        return Anchors(self.anchor_offsets, self.keys.gather(2, index), self.values.gather(2, index))

    def whole(self) -> Entry:
        return self

    def to(self, device: str) -> Entry:
        return Entry(self.tokens, self.keys.to(device), self.values.to(device), self.anchor_offsets.to(device))
