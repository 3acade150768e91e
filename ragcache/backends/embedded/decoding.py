"""A prompt that has been prefilled, and the tokens that follow it."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ragcache.backends.embedded.model import TransformersModel
from ragcache.fusion.attention import attend_to_all, causal
from ragcache.fusion.protocol import Projections, send


class Decoding(Protocol):
    first: Tensor
    """The logits that follow the prompt."""

    def step(self, token: int) -> Tensor:
        """Appends a token and returns the logits that follow it."""

    def forced(self, tokens: list[int]) -> Tensor:
        """The logits [tokens, vocabulary] for each of `tokens`, were they the reply. No `step` may follow."""


class Workspace:
    """Fusion's `Cache`, in one tensor [layers, 2, heads, capacity, dim]: the only copy of a request's KV."""

    def __init__(self, kv: Tensor) -> None:
        self.kv = kv
        self._layers = [layer.unbind() for layer in kv]

    def read(self, layer: int, end: int) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[layer]
        return keys[:, :end], values[:, :end]

    def write(self, layer: int, positions: Tensor, keys: Tensor, values: Tensor) -> None:
        for target, source in zip(self._layers[layer], (keys, values), strict=True):
            target.index_copy_(1, positions, source)

    def write_layers(self, first: int, positions: Tensor, kv: Tensor) -> None:
        self.kv[first : first + len(kv)].index_copy_(3, positions, kv)


class WorkspaceDecoding:
    """`windows` holds each layer's sliding window, if it has one."""

    def __init__(
        self, model: TransformersModel, workspace: Workspace, length: int, hidden: Tensor, windows: list[int | None]
    ) -> None:
        self.model, self.workspace, self._windows = model, workspace, windows
        self._prompt_length = self._length = length
        self.first = model.logits(hidden)[0]

    def step(self, token: int) -> Tensor:
        return self._extend([token])[0]

    def forced(self, tokens: list[int]) -> Tensor:
        self._length = self._prompt_length
        # Rows that run together cannot each have a window of their own.
        runs = [[token] for token in tokens[:-1]] if any(self._windows) else [tokens[:-1]]
        return torch.cat([self.first[None], *(self._extend(run) for run in runs if run)])

    def _extend(self, tokens: list[int]) -> Tensor:
        positions = torch.arange(self._length, self._length + len(tokens))
        slots = send(positions, self.model)
        self._length += len(tokens)
        attention = attend_to_all if len(tokens) == 1 else causal(positions, self.model, self._length)

        def attend(new: Projections) -> Tensor:
            self.workspace.write(new.layer, slots, new.keys, new.values)
            keys, values = self.workspace.read(new.layer, self._length)
            if window := self._windows[new.layer]:
                keys, values = keys[:, -window:], values[:, -window:]
            return attention(new.queries, keys, values, new.scale)

        hidden = self.model.run_all(torch.tensor(tokens), positions, attend)
        assert hidden is not None
        return self.model.logits(hidden)


class StockDecoding:
    """transformers' own forward pass and cache, for what cannot be fused."""

    def __init__(self, network: Any, prompt: list[int]) -> None:
        self._network, self._prompt = network, list(prompt)
        self._state: dict[str, Any] = {}
        self.first = self._extend(prompt)[0]

    def step(self, token: int) -> Tensor:
        return self._extend([token])[0]

    def forced(self, tokens: list[int]) -> Tensor:
        self._state = {}
        return self._extend(self._prompt + tokens[:-1], len(tokens))

    def _extend(self, tokens: list[int], keep: int = 1) -> Tensor:
        ids = torch.tensor([tokens], device=self._network.device)
        output = self._network(input_ids=ids, use_cache=True, logits_to_keep=keep, **self._state)
        # A model takes its cache back under the name that it returned it by, which differs between models.
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output)
        self._state = {name: output[name]}
        logits: Tensor = output.logits[0, -keep:].float()
        return logits
