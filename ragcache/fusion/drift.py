"""Corrects stored KV for the length of the text that now precedes it.

A token's true KV differs from its stored KV partly in a way that has nothing to do with what the earlier text says.
For each layer and head, that part is close to a sum of a few vectors, the rates, each times a term that depends only
on where the token stands.
"""

import base64
from functools import lru_cache

import torch
from torch import Tensor

TERMS = 3
FARTHEST = 8192
"""The rates are fitted on prompts of a few thousand tokens, and are not followed far beyond them."""
MAX_RATE = 64.0


def terms(positions: Tensor, offsets: Tensor) -> Tensor:
    """[tokens, TERMS], from where tokens stand in the prompt and in their chunks.

    Two say how much more text precedes a token than its own chunk's, on a short scale and a long one. The third fades
    over the chunk's first words.
    """
    moved = positions.clamp(max=FARTHEST)[:, None] / (offsets[:, None] + torch.tensor([32, 512]))
    return torch.cat([moved.log_().clamp_(min=-1.5), 1 / (1 + offsets[:, None] / 8)], 1)


def pack(rates: Tensor) -> str:
    return base64.b64encode(rates.to("cpu", torch.float16).numpy().tobytes()).decode()


@lru_cache(4)
def unpack(drift: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The rates, flat. They may come from the network, so none is let through that would overflow attention."""
    rates = torch.frombuffer(bytearray(base64.b64decode(drift)), dtype=torch.float16)
    return rates.nan_to_num(0).clamp_(-MAX_RATE, MAX_RATE).to(dtype).to(device, non_blocking=True)
