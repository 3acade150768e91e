"""The commands that change and inspect a knowledge base."""

import sys
import textwrap
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ragcache.errors import BackendError, InputError
from ragcache.knowledge.records import DocumentInfo
from ragcache_app.cli.common import (
    DEFAULT_KB,
    Backend,
    CollectionName,
    Embedder,
    Filters,
    Json,
    Kb,
    Model,
    QdrantUrl,
    TopK,
    key_values,
    open_cache,
    pause,
    place,
    print_json,
    progress_bars,
    say,
    show,
    size,
)

if TYPE_CHECKING:
    from ragcache.interface import Interface
    from ragcache_ingest import SyncReport

Precompute = Annotated[
    Literal["all", "budget", "lazy"] | None,
    typer.Option(help="Compute KV for all chunks, for those that fit the disk budget (default), or on first use."),
]
SwitchModel = Annotated[
    bool, typer.Option("--switch-model", help="Change to --model: keep the documents and compute their KV again.")
]


def ingest(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Folders and files.", readable=False)],
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    model: Model = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep running, and follow every change.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the changes and their cost; write nothing.")] = False,
    include: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Sync only these files.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Keep these out of the index.")] = None,
    name: Annotated[str | None, typer.Option(help="Open the ids with this instead of the path's own name.")] = None,
    moved: Annotated[bool, typer.Option("--moved", help="The folder of this name has moved to PATH.")] = False,
    metadata: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Give this to every file.")] = None,
    precompute: Precompute = None,
    switch_model: SwitchModel = False,
    backend: Backend = None,
    embedder: Embedder = None,
    qdrant: QdrantUrl = None,
    collection: CollectionName = None,
) -> None:
    """Make the knowledge base match folders and files, and compute their KV."""
    if dry_run and (watch or switch_model):
        raise InputError("--dry-run changes nothing, so it cannot go with --watch or --switch-model: leave one out.")
    shared = key_values(metadata)

    import ragcache_ingest

    with open_cache(
        kb,
        missing="empty" if dry_run else "create",
        share=watch,
        model=model,
        switch_model=switch_model,
        precompute=precompute,
        backend=backend,
        embedder=embedder,
        qdrant=qdrant,
        collection=collection,
    ) as rag:
        sync = ragcache_ingest.FolderSync(
            rag, paths, name=name, moved=moved, include=include or (), exclude=exclude or (), metadata=shared
        )

        def run() -> "SyncReport":
            with progress_bars() as bar:
                return sync.run(dry_run=dry_run, on_file=bar("Reading files"), progress=bar("Computing KV"))

        failed = False
        for report in ragcache_ingest.watch(paths, run) if watch else [run()]:
            _show_report(report, as_json, dry_run)
            failed = bool(report.errors)
    raise typer.Exit(failed)


def _show_report(report: "SyncReport", as_json: bool, dry_run: bool) -> None:
    for problem in (*report.errors, *report.warnings):
        say(f"{problem.path}: {problem.reason}")
    if report.cold_chunks:
        say(
            f"{report.cold_chunks:,} chunks did not fit, and get KV on first use: "
            "for more now, raise RAGCACHE_DISK_BUDGET or free the disk."
        )
    if as_json:
        print_json(report)
        return
    for document_id, change in report.planned.items():
        show(f"{change:6} {document_id}")
    counts = ", ".join(f"{count:,} {label}" for label, count in vars(report.documents).items())
    others = f"; {report.unsupported:,} files of other kinds passed over" if report.unsupported else ""
    show(f"{'Dry run' if dry_run else 'Documents'}: {counts}{others}.")
    show(
        f"KV {'to compute' if dry_run else 'computed'}: {report.computed_chunks:,} chunks, "
        f"{report.computed_tokens:,} tokens, {size(report.computed_bytes)}."
    )


def follow(
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    qdrant: QdrantUrl = None,
    collection: CollectionName = None,
    once: Annotated[bool, typer.Option("--once", help="Catch up once, then stop.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="The pause between passes.")] = 30,
    grace: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long deleted text keeps its KV. Default: 600.")
    ] = None,
    model: Model = None,
    precompute: Precompute = None,
    switch_model: SwitchModel = False,
    backend: Backend = None,
) -> None:
    """Keep the KV in step with a Qdrant collection that others write to. It never writes to the collection."""
    with open_cache(
        kb,
        missing="create",
        share=not once,
        qdrant=qdrant,
        collection=collection,
        follow_grace=grace,
        model=model,
        switch_model=switch_model,
        precompute=precompute,
        backend=backend,
    ) as rag:
        first = True
        while True:
            try:
                with progress_bars() as bar:
                    done = rag.follow(progress=bar("Computing KV"))
            except BackendError as error:
                if first:
                    raise
                say(f"This pass failed, and the next will try again: {error}")
            else:
                if as_json:
                    print_json(done)
                elif first or done.computed_tokens or done.dropped:
                    show(
                        f"{done.chunks:,} chunks. KV: {done.computed_chunks:,} computed ({done.computed_tokens:,} "
                        f"tokens), {done.dropped:,} dropped, {done.in_grace:,} in their grace period."
                    )
            if once:
                return
            first = False
            pause(interval)


def search(
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    k: TopK = 8,
    filters: Filters = None,
    embedder: Embedder = None,
) -> None:
    """Show the chunks nearest to a question."""
    with open_cache(kb, embedder=embedder) as rag:
        hits = rag.search(question, k, key_values(filters))
    if not hits:
        say("Nothing found: " + ("loosen the filter." if filters else "the knowledge base is empty."))
    if as_json:
        print_json(hits)
        return
    for hit in hits:
        show(f"{hit.score:.3f}  {place(hit)}\n{textwrap.indent(hit.text, '    ')}\n")


def remove(
    document_ids: Annotated[
        list[str], typer.Argument(metavar="DOCUMENT_ID...", help="As `search` shows them. `docs/` means all under it.")
    ],
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    backend: Backend = None,
) -> None:
    """Erase documents and their KV."""
    with open_cache(kb, backend=backend) as rag:
        matches = {given: _matching_ids(rag, given) for given in document_ids}
        removed = rag.remove(*(document_id for found in matches.values() for document_id in found))
    unknown = [given for given, found in matches.items() if not found]
    for document_id in unknown:
        say(f"There is no document {document_id}: `ragcache status --list` shows the ids.")
    if as_json:
        print_json({"removed": removed, "unknown": unknown})
    else:
        show(f"Documents: {removed:,} removed.")
    raise typer.Exit(bool(unknown))


def _matching_ids(rag: "Interface", given: str) -> list[str]:
    if rag.document(given):
        return [given]
    following = _documents(rag, after=given) if given.endswith("/") else ()
    return list(takewhile(lambda found: found.startswith(given), (one.document_id for one in following)))


def _documents(rag: "Interface", after: str | None = None) -> list[DocumentInfo]:
    return rag.documents(sys.maxsize, after)  # each page would read every record again


def pin(
    document_ids: Annotated[list[str], typer.Argument(metavar="DOCUMENT_ID...")],
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    days: Annotated[float | None, typer.Option(help="Default: for good. 0 undoes a pin.")] = None,
    backend: Backend = None,
) -> None:
    """Keep the KV of documents from being evicted."""
    with open_cache(kb, backend=backend) as rag:
        pinned = rag.pin(*document_ids, days=days)
    if as_json:
        print_json({"pinned": pinned})
    else:
        show(f"{'Unpinned' if days == 0 else 'Pinned'} {pinned} of {len(set(document_ids))} documents.")
    raise typer.Exit(pinned < len(set(document_ids)))


def status(
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    listing: Annotated[bool, typer.Option("--list", help="List the documents instead.")] = False,
    backend: Backend = None,
) -> None:
    """Show what the knowledge base holds, and how much of it has KV."""
    if listing:
        with open_cache(kb, missing="empty", backend=backend) as rag:
            _show_documents(list(_documents(rag)), as_json)
        return

    from ragcache.knowledge.census import quick_status

    found = None if str(kb).startswith(("http:", "https:")) else quick_status(kb, backend=backend)
    if found is None:
        with open_cache(kb, missing="empty", backend=backend) as rag:
            found = rag.status()
    if as_json:
        print_json(found)
    else:
        show(f"Documents    {found.documents:,}, in {found.chunks:,} chunks (collection {found.collection})")
        show(f"Loose spans  {found.loose_spans:,}")
        show(f"KV           {found.kv.entries:,} entries, {size(found.kv.bytes)}; room for {size(found.kv.room_bytes)}")
        show(f"Coverage     {found.kv.coverage:.1%} of the chunks have KV")
        show(f"Model        {found.model or 'none yet'}")
        show(f"Embedder     {found.embedder or 'not recorded'}")


def _show_documents(documents: list[DocumentInfo], as_json: bool) -> None:
    if as_json:
        print_json(documents)
    else:
        for document in documents:
            show(f"{document.chunks:6,} chunks  {document.document_id}")
