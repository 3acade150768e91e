"""Causal attention for rows that stand at scattered positions."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ragcache.fusion.protocol import Attend, Attention, Model, send

TILE_ROWS = 64
GPU_TILE_ROWS = 1024
_HAS_BFLOAT16_PRODUCTS = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def causal(positions: Tensor, model: Model, end: int) -> Attention:
    """Attention for rows at ascending `positions` over `end` keys, of which each sees those up to its own."""
    if len(positions) == end and not _products_win(model):
        return partial(_attend, causal=True)
    return model.kernels.causal(positions, model)


def among_themselves(model: Model, count: int) -> Attend:
    """For a pass over a text's first `count` tokens, which needs no cache."""
    attention = causal(torch.arange(count), model, count)
    return lambda new: attention(new.queries, new.keys, new.values, new.scale)


def _products_win(model: Model) -> bool:
    """PyTorch's fused CPU attention leaves AVX-512's bfloat16 instructions unused. Its matrix product uses them."""
    return model.device.type == "cpu" and model.dtype == torch.bfloat16 and _HAS_BFLOAT16_PRODUCTS


class TiledAttention:
    """`Kernels.causal` in plain PyTorch. Rows go in tiles, and a tile never reads the keys past its last position."""

    def __init__(self, positions: Tensor, model: Model) -> None:
        positions = positions.cpu()
        size = TILE_ROWS if model.device.type == "cpu" else GPU_TILE_ROWS
        # The prompt's opening gets tiles of its own: beside later rows it would read all of their keys.
        opening = int((positions - positions[0] == torch.arange(len(positions))).sum())
        runs = positions.tensor_split([opening]) if size // 8 <= opening < len(positions) else [positions]
        tiles = [tile for run in runs for tile in run.tensor_split(-(-len(run) // size))]
        self._by_products = _products_win(model)
        self._sizes = [len(tile) for tile in tiles]
        # Only the stretch that a tile spans is kept of its mask, so the masks together grow linearly.
        self._masks: list[tuple[int, Tensor]] = []
        for tile in tiles:
            first, last = int(tile[0]), int(tile[-1])
            hidden = torch.arange(first, last + 1, device=model.device) > send(tile, model)[:, None]
            self._masks.append((first, torch.zeros_like(hidden, dtype=model.dtype).masked_fill_(hidden, -torch.inf)))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        attend = _tile_fused
        if self._by_products:
            # Softmax ignores a shift. Measured from the first key, which draws much of the attention, the logits that
            # matter are small enough for 16 bits, however large a bias the keys share.
            attend, keys = _tile_by_products, keys - keys[:, :1]
        parts = []
        for tile, (first, mask) in zip(queries.split(self._sizes, 1), self._masks, strict=True):
            end = first + mask.shape[1]
            parts.append(attend(tile, keys[:, :end], values[:, :end], scale, mask).transpose(0, 1))
        return torch.cat(parts).transpose(0, 1)  # token-major in memory, as the output projection wants it


def _tile_fused(queries: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor) -> Tensor:
    """`mask` covers the last keys, and those before them are seen by every row."""
    return _attend(queries, keys, values, scale, pad(mask, (keys.shape[1] - mask.shape[1], 0)))


def _tile_by_products(queries: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor) -> Tensor:
    logits = (queries * scale).reshape(len(keys), -1, queries.shape[-1]) @ keys.mT
    logits.view(len(queries), len(mask), -1)[..., -mask.shape[1] :] += mask
    return (torch.softmax(logits, -1, out=logits) @ values).view(queries.shape)


def attend_to_all(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attention with no mask. Query heads that share a KV head run as rows of one, so the KV is read once."""
    return _attend(queries.reshape(len(keys), -1, queries.shape[-1]), keys, values, scale).reshape(queries.shape)


def last_rows_weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """Attention weights [heads, rows, keys], in float32, of rows whose own keys are the last of `keys`."""
    heads, rows, dim = queries.shape
    logits = (queries.reshape(len(keys), -1, dim) @ keys.mT).view(heads, rows, -1).float().mul_(scale)
    logits[..., -rows:] += logits.new_full((rows, rows), -torch.inf).triu_(1)
    return logits.softmax(-1)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    if (causal or mask is not None) and queries.is_cuda:  # of CUDA's fused kernels, only flash has grouped heads
        keys, values = (part.repeat_interleave(len(queries) // len(part), 0) for part in (keys, values))
    grouped = len(keys) != len(queries)
    return scaled_dot_product_attention(
        queries[None], keys[None], values[None], mask, is_causal=causal, scale=scale, enable_gqa=grouped
    )[0]
