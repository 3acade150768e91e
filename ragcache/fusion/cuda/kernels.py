"""`Kernels` for CUDA. Nothing here waits for the device or reads a position on the host."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from ragcache.fusion.cuda import programs
from ragcache.fusion.protocol import Attention, Kernels, Model, send

LAYERS_AT_ONCE = 8


def tiling(dtype: torch.dtype, capability: tuple[int, int]) -> dict[str, int]:
    """Sized to the shared memory of a card: those of capability x.0 up to 10.0 have over 160 KiB, the others 99."""
    if dtype == torch.float32:
        return {"TILE": 32, "BLOCK": 32, "num_warps": 4, "num_stages": 2}
    roomy = capability in ((8, 0), (9, 0), (10, 0))
    return {"TILE": 128, "BLOCK": 64, "num_warps": 8, "num_stages": 3 if roomy else 2}


def _causal(positions: Tensor, model: Model) -> Attention:
    placed = send(positions, model)
    return lambda queries, keys, values, scale: _attend(queries, keys, values, placed, scale)[0]


def _received(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    (heads, rows, _), length = queries.shape, keys.shape[1]
    positions = torch.arange(length - rows, length, device=keys.device)
    log_totals = _attend(queries, keys, keys, positions, scale)[1]
    received, shape = log_totals.new_empty(len(keys), length), _shape(queries, keys)
    programs.receive[math.ceil(length / shape["BLOCK"]), len(keys)](
        *(queries, keys, positions, log_totals, received, rows, length, scale * math.log2(math.e)),
        *_strides(queries, keys),
        **shape,
    )
    return received.sum(0) / (heads * rows)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    (heads, rows, dim), shape = queries.shape, _shape(queries, keys)
    output, log_totals = queries.new_empty(rows, heads, dim), queries.new_empty(rows, heads, dtype=torch.float32)
    programs.attend[math.ceil(rows * shape["GROUP"] / shape["TILE"]), len(keys)](
        *(queries, keys, values, positions, output, log_totals, rows, scale * math.log2(math.e)),
        *_strides(queries, keys, values),
        **shape,
    )
    return output.transpose(0, 1), log_totals


def _shape(queries: Tensor, keys: Tensor) -> dict[str, int]:
    tiles = tiling(queries.dtype, _capability(queries.device))
    return {"GROUP": len(queries) // len(keys), "DIM": queries.shape[-1], **tiles}


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)  # or Triton's interpreter


def _strides(*tensors: Tensor) -> list[int]:
    if any(tensor.stride(2) != 1 for tensor in tensors):
        raise ValueError("a head's numbers must be adjacent in memory")
    return [stride for tensor in tensors for stride in tensor.stride()[:2]]


def _fetch(parts: Sequence[Tensor], model: Model) -> Callable[[], list[Tensor]]:
    """Copies on a stream of its own, so that earlier layers compute meanwhile."""
    module, copier = torch.get_device_module(model.device), _copy_stream(model.device)
    with module.stream(copier):
        arrived, done = [send(part, model) for part in parts], module.Event()
        done.record()

    def wait() -> list[Tensor]:
        done.wait()  # the current stream waits, not the host
        return arrived

    return wait


@cache
def _copy_stream(device: torch.device) -> object:
    return torch.get_device_module(device).Stream()


TUNED = Kernels("triton", _causal, _received, _fetch, LAYERS_AT_ONCE)
