"""Finds the placed tokens that would be attention sinks in a full prefill.

A model may grow a new sink every few hundred tokens, and in its early layers park most of its attention there. A chunk
that was computed alone has none, and the probe cannot see what is missing. But a sink's values are nearly zero, and
the tokens that can become one have the smallest values even where they do not. Repaired, the right ones turn.
"""

import math

import torch
from torch import Tensor

from ragcache.fusion.context import Context

DEPTHS = (0.125, 0.44)
"""The part of the model's layers in which such sinks draw attention."""
SHARE = 0.04
REACH = 1024
"""The prompt's own first sink serves about this many tokens, so they add none to the count."""


def likely_sinks(context: Context) -> Tensor:
    """Indices into `context.placed`, on the device; the same on every rank."""
    model, placement, lengths = context.model, context.placement, []
    count = math.ceil(SHARE * (len(placement.slots) - REACH))
    if count <= 0:
        return placement.slots[:0]
    first, last = (depth * model.layers for depth in DEPTHS)
    for layer in range(int(first), max(int(last), int(first) + 1)):
        placement.place(layer)
        values = context.cache.read(layer, context.pieces[-1].end)[1]
        lengths.append(torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32).mean(0)[placement.slots])
    sizes = model.all_ranks(torch.stack(lengths)[None]).mean(0)
    smallest = (sizes / sizes.mean(1, keepdim=True)).amin(0)
    return smallest.topk(count, largest=False).indices
