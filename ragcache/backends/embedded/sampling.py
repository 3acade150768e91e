"""Picks the next token."""

from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ragcache.options import Options

GREEDY_BELOW = 1e-5


class Sampler:
    """Has a random generator of its own, so a seed gives the same reply whatever else runs."""

    def __init__(self, options: Options, device: torch.device) -> None:
        self._temperature = options.temperature
        self._generator = torch.Generator(device)
        if options.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(options.seed)
        self._filters: list[Any] = [TopKLogitsWarper(options.top_k)] if options.top_k else []
        if options.top_p < 1:
            self._filters.append(TopPLogitsWarper(options.top_p))

    def __call__(self, logits: Tensor) -> int:
        if self._temperature < GREEDY_BELOW:
            return int(logits.argmax())
        scores = logits[None] / self._temperature
        for narrow in self._filters:
            scores = narrow(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
