"""Chooses between the plain kernels and the tuned CUDA ones."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ragcache.fusion.attention import TiledAttention, last_rows_weights
from ragcache.fusion.protocol import Kernels, Model, send
from ragcache.fusion.support import kv_shape

logger = logging.getLogger(__name__)


def _received(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    return last_rows_weights(queries, keys, scale).mean((0, 1))


def _fetch(parts: Sequence[Tensor], model: Model) -> Callable[[], list[Tensor]]:
    return lambda: [send(part, model) for part in parts]


PLAIN = Kernels("plain", TiledAttention, _received, _fetch, layers_at_once=1)


def choose_kernels(model: Model, config: Any, ranks: int = 1) -> Kernels:
    """The tuned kernels if they run on this device, in the model's shape, and agree with the plain ones."""
    if model.device.type != "cuda":
        return PLAIN
    try:
        from ragcache.fusion.cuda.kernels import TUNED

        _, kv_heads, dim = kv_shape(config)
        compare(TUNED, model, config.num_attention_heads // ranks, kv_heads // ranks, dim)
    except Exception as error:
        logger.warning("Using plain attention, since the Triton kernels failed their check: %.300s", repr(error))
        return PLAIN
    return TUNED


def compare(kernels: Kernels, model: Model, heads: int, kv_heads: int, dim: int) -> None:
    """Raises unless `kernels` give what the plain ones give, to the precision of the model's dtype."""
    tolerance = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    samples = [_sample(each, model, heads, kv_heads, dim) for each in (kernels, PLAIN)]
    for actual, expected in zip(*samples, strict=True):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def _sample(kernels: Kernels, model: Model, heads: int, kv_heads: int, dim: int) -> Iterator[Tensor]:
    generator, length, rows = torch.Generator().manual_seed(0), 333, 75
    shapes = (heads, rows, dim), (kv_heads, length, dim), (kv_heads, length, dim)
    parts = [torch.randn(shape, generator=generator).to(model.dtype) for shape in shapes]
    queries, keys, values = kernels.fetch(parts, model)()
    positions = torch.randperm(length, generator=generator)[:rows].sort().values
    yield kernels.causal(positions, model)(queries, keys, values, dim**-0.5)
    yield kernels.received(queries, keys, dim**-0.5) * length
