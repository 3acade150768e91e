"""SGLang's model and KV pool, as fusion's `Model` and `Cache`."""

import math
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_forward
from torch import Tensor

from ragcache.fusion.kernels import choose_kernels
from ragcache.fusion.protocol import Attend, PassEnded, Projections, call_attend, send
from ragcache.fusion.rotation import Rotation
from ragcache.fusion.support import kv_shape

MAX_ROWS = 4096
"""Passes run outside SGLang's memory plan, so they are kept to about the size of one of its prefill chunks."""


class SGLangModel:
    """Runs SGLang's own decoder, eagerly, with attention replaced for the one pass."""

    max_rows = MAX_ROWS
    has_int8 = False

    def __init__(self, context: Any) -> None:
        self.runner = context.tp_worker.model_runner
        self.rank: int = context.tp_rank
        self._group, self._ranks = context.tp_group, context.tp_size
        self._decoder = self.runner.model.model
        self.attentions = [layer.self_attn.attn for layer in self._decoder.layers]
        self._rope = self._decoder.layers[0].self_attn.rotary_emb
        pool = self.runner.token_to_kv_pool.layer_router.read(0)
        if not (pool.plain and pool.key().dim() == 3 and self._rope.is_neox_style):
            raise RuntimeError("ragcache does not support this KV pool's layout, or interleaved RoPE.")
        self.layers = len(self.attentions)
        self.device: torch.device = pool.key().device
        self.dtype: torch.dtype = self.runner.dtype
        self.window: int = min(context.model_config.context_len, len(self._rope.cos_sin_cache))
        self.vocabulary: int = context.model_config.vocab_size
        self.token_numbers = 2 * math.prod(kv_shape(context.model_config.hf_config))
        own = self.attentions[0].tp_k_head_num
        self.heads = slice(self.rank * own, (self.rank + 1) * own)
        self.kernels = choose_kernels(self, context.model_config.hf_config, self._ranks)

    def run(self, tokens: Tensor, positions: Tensor, attend: Attend, rough: int = 0) -> Tensor | None:
        length, placed = len(positions), send(positions, self)
        batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND,
            batch_size=1,
            input_ids=send(tokens, self),
            positions=placed,
            req_pool_indices=placed.new_zeros(1),
            seq_lens=placed.new_full((1,), length),
            seq_lens_sum=length,
            # Slot 0 is SGLang's scratch slot. It takes the store that some models fuse into their RoPE kernel.
            out_cache_loc=torch.zeros_like(placed),
        )
        standing_in = ForwardContext(attn_backend=_AttentionBackend(self.runner, attend))
        with (
            self.runner.model_context(),
            get_forward().scoped(forward_batch=batch),
            forward_context(standing_in, forward_batch=batch),
        ):
            try:
                hidden: Tensor = self._decoder(batch.input_ids, placed, batch)
            except PassEnded:
                return None
        return hidden[-1:]

    def rotation(self, positions: Tensor) -> Rotation:
        return Rotation(*self._rope.cos_sin_cache[send(positions, self)].to(self.dtype).chunk(2, -1))

    def all_ranks(self, part: Tensor) -> Tensor:
        if self._ranks == 1:
            return part
        joined: Tensor = self._group.all_gather(part.contiguous(), dim=0)
        return joined

    def poll_ranks(self, value: Any) -> list[Any]:
        """Every rank's `value`, exchanged on the host. All ranks must call it together."""
        return [value] if self._ranks == 1 else list(self._group.all_gather_object(value))


class _AttentionBackend:
    plans_padded_extend_rows = False

    def __init__(self, runner: Any, attend: Attend) -> None:
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self._attend = attend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: Any, *_: Any, **__: Any) -> Tensor:
        heads = (part.transpose(0, 1) for part in (q.reshape(len(q), layer.tp_q_head_num, -1), k, v))
        queries, keys, values = heads
        return call_attend(self._attend, Projections(layer.layer_id, queries, keys, values, layer.scaling)).flatten(1)


class PoolCache:
    """The first `length` of one request's slots in SGLang's KV pool."""

    def __init__(self, model: SGLangModel, request: Any, length: int) -> None:
        self._model, self._pool = model, model.runner.token_to_kv_pool.layer_router
        self._slots = model.runner.req_to_token_pool.req_to_token[request.kv.req_pool_idx, :length].long()

    def read(self, layer: int, end: int) -> tuple[Tensor, Tensor]:
        attention, stored, dtype = self._model.attentions[layer], self._pool.read(layer), self._model.dtype
        keys, values = (side[self._slots[:end]].to(dtype).transpose(0, 1) for side in (stored.key(), stored.value()))
        if attention.k_scale is not None and stored.key().dtype != dtype:
            return keys * attention.k_scale, values * attention.v_scale
        return keys, values

    def write(self, layer: int, positions: Tensor, keys: Tensor, values: Tensor) -> None:
        attention = self._model.attentions[layer]
        # Always copies: an fp8 pool divides its arguments by the scales in place.
        keys, values = (side.transpose(0, 1).clone(memory_format=torch.contiguous_format) for side in (keys, values))
        slots = KVWriteLoc(self._slots[positions])
        self._pool.layer(layer).store(attention, slots, keys, values, attention.k_scale, attention.v_scale)

    def write_layers(self, first: int, positions: Tensor, kv: Tensor) -> None:
        for layer, (keys, values) in enumerate(kv, first):  # the pool has a buffer for each layer
            self.write(layer, positions, keys, values)
