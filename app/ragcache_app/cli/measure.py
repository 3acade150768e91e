"""The commands that measure."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ragcache_app.cli.common import DEFAULT_KB, Backend, Json, Kb, Model, print_json, progress_bars, say, show

if TYPE_CHECKING:
    from ragcache.calibration.metrics import Estimate
    from ragcache.calibration.report import Summary
    from ragcache.engine import Engine


def bench(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[QUESTIONS.jsonl]...", help="Default: a small built-in set.")
    ] = None,
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    policies: Annotated[
        list[str] | None,
        typer.Option(
            "--policy",
            metavar="NAME[@RATIO][/N]",
            help="Repeatable. /N: on every Nth question. Default: every policy and two controls.",
        ),
    ] = None,
    templates: Annotated[
        list[str] | None,
        typer.Option("--template", help="ask (default), system, question-first or numbered. Several take turns."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many questions.")] = None,
    seed: Annotated[int, typer.Option(help="Decides the order of the passages.")] = 0,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A run found here is resumed.")] = Path("ragcache-bench"),
    model: Model = None,
    backend: Backend = None,
) -> None:
    """Measure the speed and quality of every policy beside full prefill."""
    from ragcache.calibration.questions import read_questions
    from ragcache_app import demo

    questions = (read_questions(files) if files else demo.questions())[:limit]

    from ragcache.calibration.bench import DEFAULT_ARMS, Benchmark
    from ragcache.calibration.report import plot, summarise, summarise_by

    with scratch_engine(kb, model, backend) as engine, progress_bars() as bar:
        benchmark = Benchmark(engine, policies or DEFAULT_ARMS, templates or ["ask"], seed)
        show_progress, done = bar("Questions"), count(1)
        rows = benchmark.run(questions, out / "results.jsonl", lambda: show_progress(next(done), len(questions)))
    pooled, sets, shapes = summarise(rows), summarise_by(rows, "set"), summarise_by(rows, "template")
    plot(pooled, out / "plot.png")
    if as_json:
        print_json({"pooled": pooled, "sets": sets, "templates": shapes, "plot": str(out / "plot.png")})
        return
    for parts in (sets, shapes):
        for name, summary in parts.items() if len(parts) > 1 else ():
            _show_summary(name, summary)
    _show_summary("All", pooled)
    show(f"Brackets are paired 95% intervals. Rows and plot: {out}")


def check(kb: Kb = DEFAULT_KB, as_json: Json = False, model: Model = None, backend: Backend = None) -> None:
    """Test fusion on your own model and server: connection, equality at ratio 1.0, reuse and speed."""
    from ragcache.calibration.check import check
    from ragcache_app import demo

    steps = []
    with scratch_engine(kb, model, backend) as engine:
        for step in check(engine, demo.questions()):
            steps.append(step)
            (say if as_json else show)(f"{'ok' if step.passed else 'FAILED':7}{step.name:12}{step.detail}")
    failed = [step.name for step in steps if not step.passed]
    if as_json:
        print_json({"passed": not failed, "steps": steps})
    else:
        show(f"Not ready: {', '.join(failed)} failed." if failed else "Ready: fusion is right and saves time here.")
    raise typer.Exit(bool(failed))


@contextmanager
def scratch_engine(kb: Path, model: str | None, backend: str | None) -> Iterator["Engine"]:
    """An engine with the model and profile of `kb`, if that exists, and a KV store of its own. `kb` may be in use."""
    from ragcache.engine import Engine
    from ragcache.knowledge.folder import Manifest
    from ragcache.knowledge.names import MANIFEST_FILE
    from ragcache.knowledge.opening import read_settings
    from ragcache.profile import PROFILE_FILE

    settings = read_settings({"model": model, "backend": backend})
    if not settings.model and (kb / MANIFEST_FILE).exists():
        remembered = Manifest.model_validate_json((kb / MANIFEST_FILE).read_bytes())
        settings = settings.model_copy(update={"model": remembered.model})
    with tempfile.TemporaryDirectory() as folder, closing(Engine(Path(folder), str(uuid.uuid4()), settings)) as engine:
        if (kb / PROFILE_FILE).exists():
            shutil.copy(kb / PROFILE_FILE, folder)
        yield engine


def _show_summary(name: str, summary: "Summary") -> None:
    rows = [["policy", "recomputed", "first token", "sooner", "F1", "of full's", "if full right", "KL", "decoding"]]
    for label, arm in summary.arms.items():
        where_right = "-" if arm.f1_where_full_is_right is None else f"{arm.f1_where_full_is_right:.3f}"
        speed = [f"{arm.recomputed_share:.0%}", f"{arm.ttft_ms:,.0f} ms", _interval(arm.speedup, ".2f")]
        quality = [f"{arm.f1:.3f}", _interval(arm.f1_ratio, ".2f"), where_right, _interval(arm.kl, ".3f")]
        rows.append([label, *speed, *quality, f"{arm.decode_speedup.value:.2f}x" if arm.decode_speedup else "-"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    show(f"{name}: {summary.questions} questions of about {summary.prompt_tokens:,.0f} tokens")
    for row in rows:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    show(f"Ingest computed {summary.ingest_speedup:.2f} times as many tokens a second as full prefill.\n")


def _interval(estimate: "Estimate | None", style: str) -> str:
    return f"{estimate.value:{style}} [{estimate.low:{style}}, {estimate.high:{style}}]" if estimate else "-"
