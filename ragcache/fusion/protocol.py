"""What fusion needs from an inference engine. Every tensor of heads is [heads, tokens, dim].

Tokens and positions may be on the host or on the device, but those on the device are never read back, which would
wait for it. `Cache` takes positions on the device.
"""

from collections.abc import Callable, Sequence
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


class PassEnded(Exception):
    """Unwinds a model's forward pass from inside its attention."""


def call_attend(attend: Attend, new: Projections) -> Tensor:
    """For an engine's attention hook: the output as [tokens, heads, dim], or `PassEnded`, for its `run` to catch."""
    output = attend(new)
    if output is None:
        raise PassEnded
    return output.transpose(0, 1)


Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""From queries, keys, values and a scale to the output, shaped like the queries."""


class Kernels(NamedTuple):
    """The steps of fusion whose fastest form depends on the device."""

    name: str
    causal: Callable[[Tensor, "Model"], Attention]
    """Attention in which row i sees the keys up to `positions[i]`, which ascend. Made once for a pass."""
    received: Callable[[Tensor, Tensor, float], Tensor]
    """Each key's mean weight, in float32, over queries whose own keys are the last."""
    fetch: Callable[[Sequence[Tensor], "Model"], Callable[[], list[Tensor]]]
    """May start to bring tensors to the device. The function that it returns gives them there."""
    layers_at_once: int
    """How many layers of stored KV are placed together."""


class Model(Protocol):
    """A decoder, or one tensor-parallel rank of it."""

    layers: int
    device: torch.device
    dtype: torch.dtype
    window: int
    """Positions are below this."""
    max_rows: int
    """The most tokens that one pass should run."""
    heads: slice
    """This rank's share of the KV heads."""
    kernels: Kernels
    has_int8: bool

    def run(self, tokens: Tensor, positions: Tensor, attend: Attend, rough: int = 0) -> Tensor | None:
        """Runs tokens at any positions. Returns the last one's final hidden state, unless `attend` ended the pass.

        The first `rough` of them are multiplied in int8, which needs `has_int8`.
        """

    def rotation(self, positions: Tensor) -> Rotation: ...

    def all_ranks(self, part: Tensor) -> Tensor:
        """Every rank's `part`, joined along the first dimension. All ranks must call it together."""


def send(tensor: Tensor, model: Model) -> Tensor:
    """`tensor` on the model's device, without waiting for it."""
    return tensor.to(model.device, non_blocking=True)


class Cache(Protocol):
    """One request's KV, by position. Keys are rotated."""

    def read(self, layer: int, end: int) -> tuple[Tensor, Tensor]:
        """Keys and values of the positions before `end`."""

    def write(self, layer: int, positions: Tensor, keys: Tensor, values: Tensor) -> None: ...

    def write_layers(self, first: int, positions: Tensor, kv: Tensor) -> None:
        """Writes [layers, 2, heads, tokens, dim], keys before values, from layer `first` on."""
