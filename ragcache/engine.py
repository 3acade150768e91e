"""The engine: computes, erases and answers from the KV of texts. It knows nothing of documents."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from ragcache import accounting
from ragcache.backends.base import Backend, Request
from ragcache.backends.embedded.backend import EmbeddedBackend
from ragcache.errors import InputError, UnfusableModelError
from ragcache.fusion.plan import Plan, Recipe, Reuse, Span
from ragcache.fusion.support import kv_shape
from ragcache.lazy import once
from ragcache.options import Message, Options, clean_messages
from ragcache.policies import MIN_FUSED_TOKENS, recipe_for
from ragcache.profile import binding, find_profile
from ragcache.prompt.builder import Prompt, PromptBuilder
from ragcache.prompt.recognise import MIN_SPAN_CHARS, Recogniser
from ragcache.prompt.template import Opening
from ragcache.records import Answer, FinishReason, Hit
from ragcache.reply import Reply
from ragcache.settings import EngineSettings
from ragcache.store.entry import ANCHOR_SHARE
from ragcache.store.keys import Key, digest, setup_id, span_id
from ragcache.stream import Emit, Stream
from ragcache.tools import CallFormat

logger = logging.getLogger(__name__)

OnUse = Callable[[list[str], list[str]], None]
"""Gets an answer's recognised texts: those that had KV or needed none, and those that lacked it. Must not block."""

LOOKUP_TEXTS = 64


class Cost(NamedTuple):
    tokens: int
    bytes: int


class Engine:
    """Thread-safe. Constructing it loads nothing, and `held`, `drop` and `room` load no model."""

    def __init__(self, folder: Path, tenant: str, settings: EngineSettings) -> None:
        self.folder, self.settings = folder, settings
        self._tenant = digest(tenant)
        self.backend = _open_backend(folder, self._tenant, settings)

    @property
    def model(self) -> str:
        return self.backend.checkpoint.name

    @property
    def context_window(self) -> int:
        return self.prompts.window

    @once
    def prompts(self) -> PromptBuilder:
        checkpoint, window = self.backend.checkpoint, self.backend.identity.window
        reach = min(window, checkpoint.sliding_window or window)
        return PromptBuilder(checkpoint.tokeniser, self.settings.chat_template, window, reach)

    @once
    def binding(self) -> str:
        """What a profile must have been made for."""
        backend = self.backend
        return binding(backend.identity.weights, setup_id(backend.checkpoint.folder), self.prompts.framing.lead_in)

    @once
    def calibrated(self) -> Recipe | None:
        profile = find_profile(self.folder, self.binding)
        return profile.recipe if profile else None

    @once
    def call_format(self) -> CallFormat:
        return CallFormat(self.prompts.tokeniser, self.settings.chat_template)

    def verify(self) -> None:
        """Raises unless the model's configuration and tokenizer load."""
        _ = self.backend.checkpoint

    def warm_up(self) -> None:
        """Loads the model now, rather than for the first request."""
        _ = self.prompts
        self.backend.warm_up(self.calibrated)

    def compute(self, texts: Iterable[str], progress: Callable[[int], None] | None = None) -> int:
        """Stores KV for the texts that lack it, and returns the tokens computed. Queries run between its batches."""
        report = progress or (lambda count: None)
        computed = 0
        for page in batched(texts, LOOKUP_TEXTS):
            wanted = {self.key(text): text for text in page if self._storable(text)}
            lacking = self.backend.lacking(list(wanted))
            report(len(page) - len(lacking))
            batch: dict[str, list[int]] = {}
            for key in lacking:
                batch[key.span] = self.prompts.chunk_tokens(wanted[key]).ids
                size = sum(map(len, batch.values()))
                if size >= self.backend.identity.batch_tokens or key is lacking[-1]:
                    self.backend.encode(self.prompts.framing, batch)
                    report(len(batch))
                    computed, batch = computed + size, {}
            if lacking:
                self.backend.publish(lacking)
        return computed

    def cost(self, texts: Iterable[str]) -> list[Cost]:
        """What `compute` would take for each text. Bytes are a slight overestimate."""
        return [self._cost(text) if self._storable(text) else Cost(0, 0) for text in texts]

    def held(self) -> dict[str, int]:
        return self.backend.held()

    def drop(self, spans: Collection[str]) -> None:
        self.backend.drop(spans)

    def pin(self, spans: Collection[str], until: float) -> None:
        self.backend.pin(spans, until)

    def room(self) -> int:
        return self.backend.room()

    def stream(
        self,
        source: Sequence[Message] | str,
        options: Options,
        spans: Recogniser,
        *,
        started: float,
        sources: Sequence[Hit] = (),
        on_use: OnUse | None = None,
        recipe: Recipe | None = None,
        inspect: Callable[[Any], None] | None = None,
    ) -> Stream:
        """Queues a generation. Bad input raises here. `recipe` and `inspect` are for measurements."""
        if options.tool_choice == "none" or not options.tools:
            options = options.model_copy(update={"tools": None})
        elif isinstance(source, str):
            raise InputError("Tools need the chat template. Use `chat` rather than `complete`.")
        elif opening := self.call_format.opening(options):
            source = [*clean_messages(source), {"role": "assistant", "opening": Opening(opening)}]
        prompt = self.prompts.build(source, options, spans)
        plan, note = self.plan(prompt, options, recipe)
        fitting = min(options.max_tokens, self.context_window - len(prompt.tokens.ids))
        request = Request(prompt.tokens.ids, plan, options.model_copy(update={"max_tokens": fitting}), inspect)
        produce = partial(self._produce, prompt, request, note, started, list(sources), on_use)
        return Stream(produce, self.backend.executor, sources)

    def close(self) -> None:
        """Finishes the requests that are queued."""
        self.backend.close()

    def plan(self, prompt: Prompt, options: Options, recipe: Recipe | None) -> tuple[Plan | None, str | None]:
        """The plan, or None for an exact prefill; and why, where the policy asked for more."""
        if options.policy == "exact":
            return None, None
        checkpoint, length = self.backend.checkpoint, len(prompt.tokens.ids)
        reason = checkpoint.unfusable
        if checkpoint.sliding_window and length > checkpoint.sliding_window:
            reason = f"the prompt's {length:,} tokens exceed its sliding window of {checkpoint.sliding_window:,}"
        if reason:
            refusal = UnfusableModelError(self.model, reason)
            if options.policy != "auto":
                raise refusal
            return None, str(refusal)
        recognised = sum(found.end - found.start for _, found in prompt.chunks)
        if not recognised:
            return None, "the prompt holds no stored chunk"
        if options.policy == "auto" and options.ratio is None and not recipe and recognised < MIN_FUSED_TOKENS:
            return None, f"the prompt holds fewer than {MIN_FUSED_TOKENS} stored tokens"
        spans = [Span(self.key(text), *found) for text, found in prompt.chunks]
        return Plan(spans, prompt.question, recipe or recipe_for(options, self.calibrated), prompt.sentences), None

    def _produce(
        self,
        prompt: Prompt,
        request: Request,
        note: str | None,
        started: float,
        sources: list[Hit],
        on_use: OnUse | None,
        emit: Emit,
        cancelled: threading.Event,
    ) -> Answer:
        checkpoint = self.backend.checkpoint
        reader = self.call_format.reader(request.options, emit) if request.options.tools else None
        decode, emit = (reader.decode, reader.feed) if reader else (checkpoint.tokeniser.decode, emit)
        reply = Reply(decode, request.tokens, request.options.stop, emit)
        reuse, count, ttft = Reuse(), 0, 0.0
        finish: FinishReason = "length"
        try:
            with closing(self.backend.generate(request, cancelled)) as events:
                for event in events:
                    if isinstance(event, Reuse):
                        reuse = event
                        continue
                    count, ttft = count + 1, ttft or time.perf_counter() - started
                    if event not in checkpoint.end_tokens:
                        reply.add(event)
                    if reply.stopped or event in checkpoint.end_tokens:
                        finish = "stop"
                        break
                    if cancelled.is_set():
                        raise CancelledError
        except CancelledError:
            if not count:
                raise
            finish = "cancelled"
        if on_use:
            texts = list(dict.fromkeys(text for text, _ in prompt.chunks))
            missing = [text for text in texts if span_id(text) in reuse.missing]
            on_use([text for text in texts if text not in missing], missing)
        policy = request.options.policy if request.plan else "exact"
        usage = accounting.usage(prompt, reuse, count, ttft * 1000, policy, note)
        text = reply.finish()
        text, calls = reader.finish() if reader else (text, [])
        finish = "tool_calls" if calls and finish == "stop" else finish
        return Answer(text, usage, finish, sources, accounting.segments(prompt, reuse), calls)

    def key(self, text: str) -> Key:
        tokens, lead_in = self.prompts.chunk_tokens(text).ids, self.prompts.framing.lead_in
        return Key.derive(self.backend.identity.fingerprint, self._tenant, span_id(text), lead_in, tokens)

    def _storable(self, text: str) -> bool:
        return len(text.strip()) >= MIN_SPAN_CHARS and self._fusable and bool(self.prompts.chunk_tokens(text).ids)

    @once
    def _fusable(self) -> bool:
        if reason := self.backend.checkpoint.unfusable:
            logger.warning("%s", UnfusableModelError(self.model, reason))
        return not reason

    def _cost(self, text: str) -> Cost:
        tokens, shape = len(self.prompts.chunk_tokens(text).ids), kv_shape(self.backend.checkpoint.config)
        token_bytes = 2 * math.prod(shape) * self.backend.identity.number_bytes + 8 * shape[0]
        return Cost(tokens, int((tokens * (1 + ANCHOR_SHARE) + 4) * token_bytes) + 256 * (shape[0] + 4))


def _open_backend(folder: Path, tenant: str, settings: EngineSettings) -> Backend:
    if settings.shared_store:
        from ragcache.store.bucket import Bucket

        Bucket(settings.shared_store)  # refuses a URL with credentials before it is remembered
    if settings.backend == "embedded":
        return EmbeddedBackend(folder, tenant, settings)
    from ragcache.backends.sglang.backend import SGLangBackend

    return SGLangBackend(tenant, settings)
