"""What fusion needs from an inference engine. Every tensor of heads is [heads, tokens, dim]."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ragcache.fusion.rotation import Rotation


class Projections(NamedTuple):
    """What enters one layer's attention. Queries and keys are rotated."""

    layer: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float


Attend = Callable[[Projections], Tensor | None]
"""Stands in for a layer's attention: returns its output, shaped like the queries, or None to end the pass."""


class Model(Protocol):
    """A decoder, or one tensor-parallel rank of it."""

    layers: int
    device: torch.device
    dtype: torch.dtype
    window: int
    """Positions are below this."""
    heads: slice
    """This rank's share of the KV heads."""

    def run(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor | None:
        """Runs tokens at any positions. Returns the last one's final hidden state, unless `attend` ended the pass."""

    def rotation(self, positions: Tensor) -> Rotation: ...

    def all_ranks(self, part: Tensor) -> Tensor:
        """Every rank's `part`, joined along the first dimension. All ranks must call it together."""


class Cache(Protocol):
    """One request's KV, by position. Keys are rotated."""

    def read(self, layer: int, end: int) -> tuple[Tensor, Tensor]:
        """Keys and values of the positions before `end`."""

    def write(self, layer: int, positions: Tensor, keys: Tensor, values: Tensor) -> None: ...
