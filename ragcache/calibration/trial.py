"""Answers one question in one way, and measures it against full prefill."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragcache.backends.embedded.decoding import Decoding, StockDecoding
from ragcache.backends.embedded.hardware import quick_emulation
from ragcache.backends.embedded.model import load_network
from ragcache.calibration.templates import ANSWER_END, ANSWER_OPENING, ANSWER_TOKENS
from ragcache.checkpoint import Checkpoint
from ragcache.engine import Engine
from ragcache.fusion.plan import Recipe
from ragcache.options import Message, Options
from ragcache.prompt.recognise import Recogniser
from ragcache.reply import Reply


@dataclass(frozen=True)
class Trial:
    text: str
    ttft_ms: float
    prompt_tokens: int
    recomputed_tokens: int
    reused_tokens: int
    decode_steps: int
    decode_ms: float
    kl: float | None
    """From full prefill's distribution, for each token of full prefill's answer. SGLang gives none."""


def token_divergences(log_probs: Tensor, theirs: Tensor) -> Tensor:
    """The KL from `log_probs` to `theirs` for each token. Both are [tokens, vocabulary]."""
    return (log_probs.exp() * (log_probs - theirs)).sum(-1)


class Teacher(NamedTuple):
    """Full prefill's answer, and the log-probabilities [tokens, vocabulary] from which each token was picked."""

    tokens: list[int]
    log_probs: Tensor
    text: str

    @classmethod
    def continuing(cls, decoding: Decoding, checkpoint: Checkpoint) -> "Teacher":
        """Decodes a short answer, greedily, from a prompt that has just been prefilled."""
        logits, tokens = [decoding.first], [int(decoding.first.argmax())]
        tokeniser = checkpoint.tokeniser
        reply = Reply(tokeniser.decode, tokeniser.plain(ANSWER_OPENING).ids, [ANSWER_END], lambda text: None)
        while tokens[-1] not in checkpoint.end_tokens:
            reply.add(tokens[-1])
            if reply.stopped or len(tokens) == ANSWER_TOKENS:
                break
            logits.append(decoding.step(tokens[-1]))
            tokens.append(int(logits[-1].argmax()))
        return cls(tokens, torch.stack(logits).log_softmax(-1), reply.finish())

    def divergence(self, decoding: Decoding, own: "Teacher | None" = None) -> float:
        """`own` is what `decoding` answered by itself. If that is the same answer, nothing is run again."""
        theirs = own.log_probs if own and own.tokens == self.tokens else decoding.forced(self.tokens).log_softmax(-1)
        return float(token_divergences(self.log_probs, theirs).mean())


def run_engine(
    engine: Engine,
    messages: Sequence[Message],
    passages: Sequence[str],
    teacher: Teacher | None,
    recipe: Recipe | None = None,
    look: Callable[[Any], None] | None = None,
    **options: Any,
) -> Trial:
    """Times the whole call, from messages to first token. Like the baseline, it gets nothing from a prefix cache."""
    spans, kl, ended = Recogniser(passages), None, None

    def inspect(decoding: Decoding) -> None:
        nonlocal kl, ended
        ended = time.perf_counter()
        kl = teacher.divergence(decoding) if teacher else None
        if look:
            look(decoding)

    started = time.perf_counter()
    parsed = Options.parse({"max_tokens": ANSWER_TOKENS, "stop": ANSWER_END, "prefix_cache": False} | options)
    answer = engine.stream(messages, parsed, spans, started=started, recipe=recipe, inspect=inspect).answer
    usage, total = answer.usage, ((ended or time.perf_counter()) - started) * 1000
    counts = usage.prompt_tokens, usage.recomputed_tokens, usage.reused_tokens, usage.completion_tokens - 1
    return Trial(answer.text, usage.ttft_ms, *counts, total - usage.ttft_ms, kl)


class PlainTransformers:
    """The baseline: a stock copy of the model with its default attention, computing logits for the last token only."""

    def __init__(self, engine: Engine, device: torch.device, dtype: torch.dtype) -> None:
        self._engine, self._checkpoint = engine, engine.backend.checkpoint
        self._network = load_network(self._checkpoint, device, dtype)

    def run(self, messages: Sequence[Message], teacher: Teacher | None = None) -> tuple[Trial, Teacher]:
        # On the engine's thread: a second team of OpenMP threads would slow both sides.
        return self._engine.backend.executor.submit(self._run, messages, teacher).result()

    @torch.inference_mode()
    def _run(self, messages: Sequence[Message], teacher: Teacher | None) -> tuple[Trial, Teacher]:
        started = time.perf_counter()
        prompt = self._engine.prompts.build(messages, Options(), Recogniser()).tokens.ids
        # The baseline stays stock: only a control, which has a teacher, may multiply in another way.
        products = quick_emulation(self._network.device, self._network.dtype) if teacher else nullcontext()
        with products:
            decoding = StockDecoding(self._network, prompt)
        int(decoding.first.argmax())  # waits for the device
        first = time.perf_counter()
        own = Teacher.continuing(decoding, self._checkpoint)
        decode_ms = (time.perf_counter() - first) * 1000
        with products:
            kl = teacher.divergence(decoding, own) if teacher else 0.0
        return Trial(own.text, (first - started) * 1000, len(prompt), 0, 0, len(own.tokens) - 1, decode_ms, kl), own
