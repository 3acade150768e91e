"""What the commands share: options, opening the knowledge base, waiting, output and progress."""

import dataclasses
import json
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ragcache.errors import InputError, RagCacheError
from ragcache.records import Hit

if TYPE_CHECKING:
    from ragcache.interface import Interface

DEFAULT_KB = Path("kb")

Kb = Annotated[
    Path,
    typer.Option(
        "--kb",
        envvar="RAGCACHE_KB",
        metavar="DIR",
        callback=lambda kb: kb.expanduser(),
        help="The knowledge base's folder, or a server's URL.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Model = Annotated[str | None, typer.Option("--model", help="A Hugging Face name or a folder. It is remembered.")]
Backend = Annotated[str | None, typer.Option("--backend", help="'embedded', or the URL of an SGLang server.")]
Embedder = Annotated[str | None, typer.Option("--embedder", help="A sentence-transformers name or folder.")]
QdrantUrl = Annotated[str | None, typer.Option("--qdrant", metavar="URL", help="A Qdrant server. It is remembered.")]
CollectionName = Annotated[str | None, typer.Option("--collection", help="The Qdrant collection. It is remembered.")]
TopK = Annotated[int, typer.Option("-k", metavar="N", help="How many chunks to retrieve.")]
Filters = Annotated[
    list[str] | None,
    typer.Option(
        "--filter", metavar="KEY=VALUE", help="Only chunks with this metadata. VALUE may be JSON. Repeatable."
    ),
]

_TERMINAL_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextmanager
def open_cache(
    kb: Path, *, missing: Literal["create", "refuse", "empty"] = "refuse", share: bool = False, **settings: Any
) -> Iterator["Interface"]:
    """Open `kb`, or go through the process that has it open. With `share`, let others go through this one.

    If `kb` does not exist yet: create it, refuse, or stand in an empty one that leaves no trace.
    """
    from ragcache.remote import find_owner

    with ExitStack() as stack:
        if owner := find_owner(kb, settings):
            yield stack.enter_context(owner)
            return

        from ragcache.knowledge.folder import is_knowledge_base

        if missing != "create" and not is_knowledge_base(kb):
            if missing == "refuse" and not (settings.get("qdrant") or os.environ.get("RAGCACHE_QDRANT")):
                raise InputError(f"The knowledge base {kb} is empty: run `ragcache ingest PATH`, or name another --kb.")
            kb = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        from ragcache.api import RagCache

        rag = stack.enter_context(RagCache(kb, **settings))
        if share:
            from ragcache_app.server import Server

            stack.enter_context(Server(rag))
        yield rag


def pause(seconds: float = math.inf) -> None:
    """Sleeps in short steps: a signal that the system hands to another thread does not wake this one."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.2))


def exit_status(error: RagCacheError) -> int:
    return 2 if isinstance(error, InputError) else 1


def key_values(pairs: list[str] | None) -> dict[str, Any] | None:
    """`team=hr year=2024` as a dict. A value is JSON if it can be, and a repeated key makes a list."""
    found: dict[str, list[Any]] = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise InputError(f"Write {pair!r} as KEY=VALUE, such as team=hr.")
        value: Any = text
        with suppress(ValueError):
            value = json.loads(text, parse_constant=str)
        found.setdefault(key, []).append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in found.items()} or None


def print_json(value: Any) -> None:
    """One line on standard output. Dataclasses may be anywhere in `value`."""
    print(json.dumps(value, default=dataclasses.asdict), flush=True)


def plain(text: str) -> str:
    """Text from a document or a model, without the characters that would steer a terminal."""
    return _TERMINAL_CONTROL.sub("", text)


def show(text: str) -> None:
    """A result, on standard output."""
    print(plain(text), flush=True)


def say(text: str) -> None:
    """A remark, on standard error."""
    print(plain(text), file=sys.stderr, flush=True)


def place(hit: Hit) -> str:
    """Such as `docs/report.pdf, page 3`."""
    labels = {"page": "page ", "sheet": "sheet ", "heading": ""}
    parts = [f"{label}{hit.metadata[key]}" for key, label in labels.items() if key in hit.metadata]
    return ", ".join([hit.document_id, *parts])


def size(count: int) -> str:
    from pydantic import ByteSize

    return ByteSize(count).human_readable(separator=" ")


@contextmanager
def progress_bars() -> Iterator[Callable[[str], Callable[[int, int], None]]]:
    """Yields a function from a label to a `(done, total)` callback. A bar shows on standard error once it is called."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    tasks: dict[str, TaskID] = {}
    tenths: dict[str, int] = {}

    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bars:

        def update(label: str, done: int, total: int) -> None:
            if console.is_terminal:
                if label not in tasks:
                    tasks[label] = bars.add_task(label)
                bars.update(tasks[label], completed=done, total=total)
            elif (tenth := done * 10 // max(total, 1)) > tenths.get(label, 0) and bars.get_time() > quiet_until:
                tenths[label] = tenth
                say(f"{label}: {done}/{total}")

        quiet_until = bars.get_time() + 1  # a log gets a line at each tenth, and none for work that is quick
        yield lambda label: lambda done, total: update(label, done, total)
