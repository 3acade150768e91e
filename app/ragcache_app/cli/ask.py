"""The commands that answer: `ask`, and `demo`."""

from pathlib import Path
from typing import Annotated

import typer

from ragcache.errors import InputError
from ragcache.records import Answer, Usage
from ragcache.stream import Stream
from ragcache_app.cli.common import (
    DEFAULT_KB,
    Backend,
    Embedder,
    Filters,
    Json,
    Kb,
    Model,
    TopK,
    key_values,
    open_cache,
    place,
    plain,
    print_json,
    progress_bars,
    say,
    show,
)

Question = Annotated[str, typer.Argument(metavar="QUESTION")]
Policy = Annotated[str, typer.Option(help="auto, exact, qcfuse, prophetkv, cacheblend, epic or block.")]
Ratio = Annotated[float | None, typer.Option(help="The share of stored tokens to recompute, from 0 to 1.")]


def ask(
    question: Annotated[str | None, typer.Argument(metavar="[QUESTION]")] = None,
    file: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A text file with a question on each line.")
    ] = None,
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    k: TopK = 8,
    policy: Policy = "auto",
    ratio: Ratio = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer. Default: 256.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: 0, the likeliest answer.")] = None,
    filters: Filters = None,
    model: Model = None,
    backend: Backend = None,
    embedder: Embedder = None,
) -> None:
    """Answer a question from the knowledge base, with its sources."""
    from ragcache.options import Options

    options = {"policy": policy, "ratio": ratio, "max_tokens": max_tokens, "temperature": temperature}
    Options.parse(options)  # before anything slow
    if (question is None) == (file is None):
        raise InputError("Give either a question or --file.")
    questions = _lines(file) if file else []
    with open_cache(kb, model=model, backend=backend, embedder=embedder) as rag:
        if question is None:
            for asked, answer in zip(
                questions, rag.ask_many(questions, k, key_values(filters), **options), strict=True
            ):
                if as_json:
                    print_json({"question": asked, **_summary(answer)})
                else:
                    show(f"{asked}\n{answer.text}{_sources(answer)}\n")
            return
        stream = rag.stream_ask(question, k, key_values(filters), **options)
        if as_json:
            print_json(_summary(stream.answer))
        else:
            say(_describe(_show_streaming(stream).usage))


def demo(
    question: Question = "How many days of paid leave do deck crew get?",
    kb: Annotated[Path, typer.Option("--kb", metavar="DIR", help="Where to keep the demo.")] = Path(".demo"),
    as_json: Json = False,
    policy: Policy = "auto",
    ratio: Ratio = None,
    model: Model = None,
    backend: Backend = None,
) -> None:
    """Ingest a few sample documents, answer a question, and time it beside full prefill."""
    from ragcache_app.demo import DOCUMENTS
    from ragcache_ingest import FolderSync

    with open_cache(kb, missing="create", model=model, backend=backend) as rag:
        with progress_bars() as bar:
            FolderSync(rag, [DOCUMENTS], name="demo").run(progress=bar("Computing KV"))
        # Loads the models and the int8 weights, so that neither timing does. With a ratio, even one chunk is fused.
        rag.ask(question, k=1, ratio=0.5, max_tokens=1, prefix_cache=False)
        stream = rag.stream_ask(question, k=12, policy=policy, ratio=ratio, max_tokens=48, prefix_cache=False)
        if not as_json:
            show(f"{question}\n")
        fused = stream.answer if as_json else _show_streaming(stream)
        full = rag.ask(question, k=12, policy="exact", max_tokens=1, prefix_cache=False).usage
    if as_json:
        print_json(_summary(fused) | {"full_prefill": full})
    else:
        show(f"\nFused         {_describe(fused.usage)}\nFull prefill  {_describe(full)}")
        show(f"The fused answer began {full.ttft_ms / fused.usage.ttft_ms:.1f} times sooner.")


def _summary(answer: Answer) -> dict[str, object]:
    return {name: getattr(answer, name) for name in ("text", "sources", "usage", "finish_reason")}


def _show_streaming(stream: Stream) -> Answer:
    for piece in stream:
        print(plain(piece), end="", flush=True)
    show(_sources(stream.answer))
    return stream.answer


def _sources(answer: Answer) -> str:
    return "\n\nSources:\n" + "\n".join(f"  {source}" for source in dict.fromkeys(map(place, answer.sources)))


def _lines(file: Path) -> list[str]:
    from ragcache_ingest import read_file

    if not (
        lines := [
            line.strip() for line in read_file("questions.txt", file.read_bytes()).text.split("\n") if line.strip()
        ]
    ):
        raise InputError(f"{file} holds no questions. Write one on each line.")
    return lines


def _describe(usage: Usage) -> str:
    return (
        f"First token in {usage.ttft_ms:,.0f} ms with {usage.policy}: {usage.reused_tokens:,} tokens reused, "
        f"{usage.recomputed_tokens:,} recomputed, {usage.fresh_tokens:,} fresh."
        + (f" Note: {usage.note}" if usage.note else "")
    )
