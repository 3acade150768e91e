"""A transformers model as fusion's `Model`, driven through transformers' attention interface."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from ragcache.backends.embedded.hardware import gains_from_int8
from ragcache.backends.embedded.int8 import Int8Layers
from ragcache.checkpoint import Checkpoint
from ragcache.fusion.attention import among_themselves
from ragcache.fusion.kernels import choose_kernels
from ragcache.fusion.protocol import Attend, PassEnded, Projections, call_attend, send
from ragcache.fusion.rotation import Rotation

ATTENTION = "ragcache"


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    return call_attend(attend, Projections(module.layer_idx, query[0], key[0], value[0], scaling))[None], None


AttentionInterface.register(ATTENTION, _attention)  # with no mask function of the same name, no mask is built


def load_network(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    """The stock transformers model."""
    _ = checkpoint.weights_id  # downloads them
    with checkpoint.loading():
        network: Any = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype, trust_remote_code=False)
    return network.to(device).requires_grad_(False)


class TransformersModel:
    """Only for a model that can be fused. Leaves `network` fit for stock use between passes.

    `sample` is some ordinary text, which shows int8 the sizes of the channels. Without it there is no int8.
    """

    heads = slice(None)

    def __init__(self, network: Any, sample: Sequence[int] = ()) -> None:
        self._network, self._decoder, self._sample = network, network.model, sample
        self.layers: int = network.config.num_hidden_layers
        self.window: int = network.config.max_position_embeddings
        self.max_rows = self.window
        self.device: torch.device = network.device
        self.dtype: torch.dtype = network.dtype
        self.kernels = choose_kernels(self, network.config)
        self.has_int8 = bool(sample) and gains_from_int8(self.device, self.dtype)
        self.cancelled = threading.Event()
        """Set by another thread, it ends the pass at the next layer with `CancelledError`."""

    def run(self, tokens: Tensor, positions: Tensor, attend: Attend, rough: int = 0) -> Tensor | None:
        precision = self.int8.used_for(rough) if rough else nullcontext()
        # The last layer's MLP gets the last row alone. Its result broadcasts over the others, which nobody reads.
        with precision, self._decoder.layers[-1].mlp.register_forward_pre_hook(_last_row):
            hidden = self.run_all(tokens, positions, attend)
        return None if hidden is None else hidden[-1:]

    def run_all(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor | None:
        """Like `run`, but returns every row's final hidden state."""

        def attend_unless_cancelled(new: Projections) -> Tensor | None:
            if self.cancelled.is_set():
                raise CancelledError
            return attend(new)

        config = self._network.config
        stock, config._attn_implementation = config._attn_implementation, ATTENTION
        try:
            output = self._decoder(
                input_ids=send(tokens, self)[None],
                position_ids=send(positions, self)[None],
                use_cache=False,
                attend=attend_unless_cancelled,
            )
        except PassEnded:
            return None
        finally:
            config._attn_implementation = stock
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._network.lm_head(hidden).float() / getattr(self._network.config, "logits_scaling", 1)
        return logits

    def rotation(self, positions: Tensor) -> Rotation:
        tables = self._decoder.rotary_emb(
            torch.empty(0, dtype=self.dtype, device=self.device), send(positions, self)[None]
        )
        return Rotation(*(table[0, :, : table.shape[-1] // 2].to(self.dtype).contiguous() for table in tables))

    def all_ranks(self, part: Tensor) -> Tensor:
        return part

    @cached_property
    def int8(self) -> Int8Layers:
        tokens, attend = torch.tensor(self._sample), among_themselves(self, len(self._sample))
        return Int8Layers(self._decoder, lambda: self.run_all(tokens, torch.arange(len(tokens)), attend))


def _last_row(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
    return (arguments[0][:, -1:],)
