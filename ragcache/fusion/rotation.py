"""Rotary position embedding, put on keys and taken off them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    """A model's own `cos` and `sin` for some positions, each [tokens, pairs].

    Dimension i pairs with i + pairs. Under partial rotary the dimensions after those stay as they are.
    """

    cos: Tensor
    sin: Tensor

    def apply(self, keys: Tensor) -> Tensor:
        """Rotates [..., tokens, dim] in place, and returns it."""
        pairs = self.cos.shape[-1]
        first, second = keys[..., :pairs], keys[..., pairs : 2 * pairs]
        carried = first * self.sin
        first.mul_(self.cos).addcmul_(second, self.sin, value=-1)
        second.mul_(self.cos).add_(carried)
        return keys

    def undo(self, keys: Tensor) -> Tensor:
        """A copy of `keys` without this rotation."""
        cos, sin = self.cos.float(), self.sin.float()
        gain = cos * cos + sin * sin  # not 1 under YaRN, nor in a 16-bit table
        return Rotation(cos / gain, -sin / gain).apply(keys.to(torch.float32, copy=True)).to(keys.dtype)
