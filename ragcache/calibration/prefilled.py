"""A case's prompts after a full prefill, each beside the stored KV that could have served it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ragcache.backends.embedded.decoding import WorkspaceDecoding
from ragcache.calibration.cases import Case
from ragcache.calibration.trial import Teacher, run_engine
from ragcache.engine import Engine
from ragcache.fusion.context import Context, usable_pieces
from ragcache.fusion.placement import Piece
from ragcache.fusion.plan import Plan
from ragcache.options import Options
from ragcache.prompt.recognise import Recogniser


@dataclass(frozen=True)
class Prefilled:
    tokens: list[int]
    plan: Plan
    pieces: list[Piece]
    decoding: WorkspaceDecoding
    answer: list[int]

    def context(self, drift: str | None) -> Context:
        """Placing it overwrites the full prefill's KV."""
        model, workspace = self.decoding.model, self.decoding.workspace
        return Context(model, workspace, self.tokens, self.pieces[0].start, self.pieces, drift)


def each_prefilled[T](engine: Engine, case: Case, look: Callable[[Prefilled], T]) -> list[T]:
    """Calls `look` on the model's thread. The case's KV must be stored, on the embedded backend."""
    seen = []

    def inspect(tokens: list[int], plan: Plan, decoding: WorkspaceDecoding) -> None:
        sources = engine.backend.store.load([span.key for span in plan.spans])  # type: ignore[attr-defined]
        pieces, _ = usable_pieces(tokens, plan.spans, sources, 0)
        answer = Teacher.continuing(decoding, engine.backend.checkpoint).tokens
        seen.append(look(Prefilled(tokens, plan, pieces, decoding, answer)))

    for messages in case.prompts:
        prompt = engine.prompts.build(messages, Options(), Recogniser(case.passages))
        if plan := engine.plan(prompt, Options(policy="qcfuse"), None)[0]:
            own = partial(inspect, prompt.tokens.ids, plan)
            run_engine(engine, messages, (), None, look=own, policy="exact", max_tokens=1, prefix_cache=True)
    return seen
