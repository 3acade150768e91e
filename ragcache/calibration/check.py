"""A self-test for a user's own model and backend."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ragcache.calibration.questions import Question
from ragcache.calibration.templates import short_answer_prompt
from ragcache.calibration.trial import Trial, run_engine
from ragcache.engine import Engine
from ragcache.errors import RagCacheError
from ragcache.store.keys import span_id

COMPARED = 3
SPEED_RATIO = 0.15


@dataclass(frozen=True)
class Step:
    name: str
    passed: bool
    detail: str


def check(engine: Engine, questions: Sequence[Question]) -> Iterator[Step]:
    """Yields each step as it ends. The questions share their passages, whose KV is erased afterwards."""
    name = "connection"
    try:
        engine.warm_up()
        yield Step(
            name, True, f"{engine.model} on {engine.settings.backend}, window of {engine.context_window:,} tokens"
        )
        name = "fusion"
        try:
            yield from _fusion_steps(engine, questions)
        finally:
            engine.drop([span_id(text) for text in questions[0].passages])
    except RagCacheError as error:
        yield Step(name, False, str(error))


def _fusion_steps(engine: Engine, questions: Sequence[Question]) -> Iterator[Step]:
    def answer(question: Question, passages: Sequence[str], **options: Any) -> Trial:
        return run_engine(engine, short_answer_prompt("ask", question.text, passages), passages, None, **options)

    costs = engine.cost(questions[0].passages)
    fitting = sum(
        sum(cost.tokens for cost in costs[: end + 1]) < engine.context_window - 256 for end in range(len(costs))
    )
    passages, started = questions[0].passages[:fitting], time.perf_counter()
    stored = engine.compute(passages)
    seconds = time.perf_counter() - started

    # Each question gets the three passages of its own document, so that its answer does not hang on rounding.
    cases = [partial(answer, question, passages[:3][::-1]) for question in questions[:COMPARED]]
    pairs = [(case(policy="qcfuse", ratio=1.0), case(policy="exact")) for case in cases]
    same = sum(fused.recomputed_tokens > 0 and fused.text == exact.text for fused, exact in pairs)
    yield Step(
        "ratio 1.0", same == len(pairs), f"{same} of {len(pairs)} fully recomputed answers equal exact prefill's"
    )

    whole = partial(answer, questions[0], passages[::-1], max_tokens=1)
    reused = whole(policy="block").reused_tokens
    yield Step(
        "reuse", reused >= 0.95 * stored > 0, f"{reused:,} of {stored:,} tokens, stored in {seconds:.1f} s, were reused"
    )

    fused = min(whole(policy="qcfuse", ratio=SPEED_RATIO).ttft_ms for _ in range(2))
    exact = min(whole(policy="exact").ttft_ms for _ in range(2))
    detail = f"first token in {fused:,.0f} ms at ratio {SPEED_RATIO}, {exact:,.0f} ms exactly: {exact / fused:.1f}x"
    yield Step("speed", fused < exact, detail)
