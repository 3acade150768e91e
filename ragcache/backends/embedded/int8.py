"""Linear layers in int8, for rows whose KV is approximate anyway. On an x86 CPU they take half of float32's time.

A few channels of a layer's input are far larger than the rest, and would use up the 8 bits. So each channel is centred
and brought part of the way to a common size (SmoothQuant, arXiv 2211.10438), and what stands out after that is spread
over its neighbours by a Hadamard rotation (QuaRot, arXiv 2404.00456). The weights take the inverse of all three steps.

Attention sinks stay in float32. Every later token reads them, so their rounding errors do not average out.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

import torch
from torch import Tensor, nn

from ragcache.backends.embedded.hardware import OneDnnLinear

BLOCK = 64
ZERO = 128
WEIGHT_STEPS = 63
"""AVX2 adds pairs of products in 16 bits, which weights of the full 8 would overflow."""
SINK_SIZE = 32
"""Times the median row's. In SmolLM2-360M a token reaches 100 as it turns into a sink, and no other passes 12."""


class _Pass:
    """Quantises each input once: queries, keys and values are all made from one."""

    def __init__(self, rough: int) -> None:
        self.rough = rough
        self._sinks = torch.zeros(rough, dtype=torch.bool)
        self._input: Tensor | None = None

    def split(self, rows: Tensor, quantiser: "_Quantiser") -> tuple[Tensor, Tensor, Tensor]:
        """The rough rows' bytes and steps, and the indices of the rows that need float32."""
        if rows is not self._input:
            quantised, steps = quantiser(rows[0, : self.rough])
            self._sinks |= steps[:, 0] > SINK_SIZE * steps.median()
            precise = nn.functional.pad(self._sinks, (0, rows.shape[1] - self.rough), value=True)
            self._input, self._split = rows, (quantised, steps, precise.nonzero()[:, 0])
        return self._split


class Int8Layers:
    """Gives the decoder's linear layers a second copy of their weights. `sample` runs ordinary text through them."""

    def __init__(self, decoder: nn.Module, sample: Callable[[], object]) -> None:
        self.current: _Pass | None = None
        copies, latest, quantiser = {}, None, None

        def copy(name: str, linear: OneDnnLinear, arguments: tuple[Tensor]) -> None:
            nonlocal latest, quantiser
            if quantiser is None or arguments[0] is not latest:
                latest = arguments[0]
                quantiser = _Quantiser(latest[0, 1:])  # the first token is an attention sink, unlike any other
            copies[name] = _Linear(linear, quantiser, self)

        with ExitStack() as hooks:
            for name, module in decoder.named_modules():
                if isinstance(module, OneDnnLinear):
                    hooks.enter_context(module.register_forward_pre_hook(partial(copy, name)))
            sample()
        for name, linear in copies.items():
            decoder.set_submodule(name, linear)

    @contextmanager
    def used_for(self, rough: int) -> Iterator[None]:
        """A pass's first `rough` rows are multiplied in int8, each until it turns into a sink."""
        self.current = _Pass(rough)
        try:
            yield
        finally:
            self.current = None


class _Quantiser:
    def __init__(self, sample: Tensor) -> None:
        self.centre = sample.mean(0)
        spread = (sample - self.centre).square_().mean(0).sqrt_()
        self.gain = (spread + spread.median() / 10).clamp_(min=1e-6).rsqrt_()
        self._shift = -self.centre * self.gain
        pair, doublings = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, math.log2(math.gcd(len(spread), BLOCK))
        self._hadamard = reduce(torch.kron, [pair] * int(doublings), torch.ones(1, 1))

    def rotate(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The rotated rows, and for each the step of which its largest number is `count`."""
        rotated = (rows.view(-1, len(self._hadamard)) @ self._hadamard).view(rows.shape)
        largest = torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True))
        return rotated, largest.clamp_(min=1e-12).div_(count)

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        rotated, steps = self.rotate(torch.addcmul(self._shift, rows, self.gain), ZERO - 1)
        return torch.addcdiv(torch.tensor(ZERO + 0.5), rotated, steps, out=rotated).to(torch.uint8), steps


class _Linear(nn.Module):
    def __init__(self, exact: OneDnnLinear, quantiser: _Quantiser, layers: Int8Layers) -> None:
        super().__init__()
        self._exact, self._quantiser, self._layers = exact.forward, quantiser, layers
        self._bias = self._exact(quantiser.centre[None])
        weight, steps = quantiser.rotate(exact.plain_weight() / quantiser.gain, WEIGHT_STEPS)
        packed = torch.ops.onednn.qlinear_prepack(weight.div_(steps).round_().to(torch.int8), [256, weight.shape[1]])
        self._weight = packed, steps[:, 0], torch.zeros(len(steps), dtype=torch.long)

    def forward(self, rows: Tensor) -> Tensor:
        current = self._layers.current
        if current is None or rows.shape[1] == 1:  # the last layer's MLP gets the last row alone
            return self._exact(rows)
        quantised, steps, precise = current.split(rows, self._quantiser)
        products = torch.ops.onednn.qlinear_pointwise.default(
            quantised, 1.0, ZERO, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        output = rows.new_empty(1, rows.shape[1], products.shape[1])
        torch.addcmul(self._bias, products, steps, out=output[0, : current.rough])
        if len(precise):
            output[:, precise] = self._exact(rows[:, precise])
        return output
