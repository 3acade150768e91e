"""Corrects stored KV for the length of the text that now precedes it.

A token's true KV differs from its stored KV partly in a way that has nothing to do with what the earlier text says.
That part is close to one vector for each layer and head, times the logarithm of how much later the token stands.
"""

import base64
from functools import lru_cache

import torch
from torch import Tensor

from ragcache.fusion.plan import Drift

SHIFT_RANGE = (-1.5, 3.0)
"""The line is fitted on prompts of a few thousand tokens, and is not followed far beyond them."""
MAX_RATE = 64.0


def shift(positions: Tensor, offsets: Tensor, lead_in: int) -> Tensor:
    """How far tokens have moved, given where they stand in the prompt and in their chunks: [tokens, 1]."""
    return (positions / (lead_in + offsets)).log_().clamp_(*SHIFT_RANGE)[:, None]


def pack(rates: Tensor, lead_in: int) -> Drift:
    return Drift(lead_in, base64.b64encode(rates.to("cpu", torch.float16).numpy().tobytes()).decode())


@lru_cache(16)
def unpack(drift: Drift, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The rates, flat. They may come from the network, so none is let through that would overflow attention."""
    rates = torch.frombuffer(bytearray(base64.b64decode(drift.rates)), dtype=torch.float16)
    return rates.nan_to_num(0).clamp_(-MAX_RATE, MAX_RATE).to(dtype).to(device, non_blocking=True)
