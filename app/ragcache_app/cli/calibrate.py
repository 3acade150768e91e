"""The `calibrate` command."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ragcache_app.cli.common import DEFAULT_KB, Json, Kb, Model, open_cache, print_json, say, show
from ragcache_app.cli.measure import scratch_engine

if TYPE_CHECKING:
    from ragcache.calibration.questions import Question
    from ragcache.interface import Interface
    from ragcache.profile import Profile

MAX_QUESTIONS = 600
MAX_DOCUMENTS = 1000
MAX_SEARCHES = 100
RETRIEVED = 12


def calibrate(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[QUESTIONS.jsonl]...", help="Default: the model writes questions on your documents."),
    ] = None,
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    minutes: Annotated[float, typer.Option(min=0, help="The time budget. A later run goes on from there.")] = 60,
    target_kl: Annotated[float, typer.Option(min=0, help="The most mean KL from full prefill, per token.")] = 0.006,
    tokens: Annotated[int, typer.Option(min=128, help="Tokens of passages in each prompt.")] = 2000,
    model: Model = None,
) -> None:
    """Find the fastest setting that keeps this model's quality, and make it what `auto` does."""
    from ragcache.calibration.questions import read_questions

    questions = read_questions(files or [])

    from ragcache.calibration.calibrate import Calibration
    from ragcache.calibration.cases import Cases

    with ExitStack() as stack:
        sources: Sequence[Question | str] = questions
        retrieve = None
        if not questions or not all(question.passages for question in questions):
            rag = stack.enter_context(open_cache(kb, model=model))
            sources, model = questions or _chunks(rag), rag.model

            def retrieve(question: str) -> list[str]:
                return [hit.text for hit in rag.search(question, RETRIEVED)]

        engine = stack.enter_context(scratch_engine(kb, model, "embedded"))
        kb.mkdir(mode=0o700, parents=True, exist_ok=True)
        calibration = Calibration(engine, Cases(engine, sources, retrieve, tokens), kb, target_kl)
        profile = calibration.run(60 * minutes, say)
    if profile is None:
        say("Time ran out before any setting was measured. Run the same command again to go on.")
        raise typer.Exit(1)
    path = profile.save(kb)
    if as_json:
        summary = profile.model_dump(exclude={"recipe": {"drift"}})
        print_json(summary | {"path": str(path), "finished": calibration.finished})
    else:
        _report(profile, path, calibration.finished)


def _chunks(rag: "Interface") -> list[str]:
    """Chunks from all over the knowledge base, found by searching for the names of some of its documents."""
    rng = random.Random(0)
    names = [document.document_id for document in rag.documents(MAX_DOCUMENTS)] or ["overview"]
    names = rng.sample(names, min(len(names), MAX_SEARCHES))
    texts = sorted({hit.text for name in names for hit in rag.search(name, MAX_QUESTIONS // len(names))})
    return rng.sample(texts, len(texts))


def _report(profile: "Profile", path: Path, finished: bool) -> None:
    show("recomputed  questions  KL      at most")
    for setting in profile.curve:
        show(f"{setting.ratio:<12.0%}{setting.questions:<11}{setting.kl:<8.3f}{setting.kl_high:.3f}")
    recipe = profile.recipe
    if recipe.ratio == 1:
        show(f"No ratio was shown to meet the target of {profile.target_kl}, so `auto` will recompute every token.")
    else:
        how = f"{'with' if recipe.drift else 'without'} drift correction{' and in int8' if recipe.int8 else ''}"
        show(f"`auto` will recompute {recipe.ratio:.0%} of stored tokens, {how}, for a KL within {profile.target_kl}.")
    show(f"Wrote {path}. A running server uses it once restarted.")
    if not finished:
        show("Time ran out. Run the same command again to measure more questions.")
