"""The `serve` command."""

import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ragcache.errors import InputError, LockedError
from ragcache_app.cli.common import (
    DEFAULT_KB,
    Backend,
    CollectionName,
    Embedder,
    Json,
    Kb,
    Model,
    QdrantUrl,
    open_cache,
    pause,
    print_json,
    say,
    show,
)

if TYPE_CHECKING:
    from ragcache.api import RagCache


def serve(
    kb: Kb = DEFAULT_KB,
    as_json: Json = False,
    host: Annotated[str, typer.Option(envvar="RAGCACHE_HOST", help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="RAGCACHE_PORT", min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="RAGCACHE_API_KEY", help="Demand this key.")] = None,
    api_key_file: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Without --api-key: demand the key in here, made if missing.")
    ] = None,
    queue: Annotated[
        int, typer.Option(envvar="RAGCACHE_QUEUE", min=1, help="The most requests that run or wait.")
    ] = 64,
    demo: Annotated[bool, typer.Option("--demo", help="Add the sample documents if there are none.")] = False,
    chat_template: Annotated[
        typer.FileText | None, typer.Option(encoding="utf-8", help="A Jinja file to use instead of the model's.")
    ] = None,
    model: Model = None,
    backend: Backend = None,
    embedder: Embedder = None,
    qdrant: QdrantUrl = None,
    collection: CollectionName = None,
) -> None:
    """Serve the knowledge base: an OpenAI-compatible API, a document API, and a web page."""
    _share_heaps()

    from ragcache.api import RagCache
    from ragcache_app.server import Server, bind

    key = (api_key or "").strip() or (_key_from(api_key_file) if api_key_file else None)
    places: dict[str, Any] = {"backend": backend, "embedder": embedder, "qdrant": qdrant, "collection": collection}
    template = chat_template.read() if chat_template else None
    with (
        bind(host, port, key) as listener,
        open_cache(kb, missing="create", model=model, chat_template=template, **places) as rag,
    ):
        if not isinstance(rag, RagCache):
            raise LockedError(f"{kb} is served already: stop that server or --watch. Start `serve` before a --watch.")
        with Server(rag, queue) as server, suppress(KeyboardInterrupt):
            _prepare(rag, demo)
            url = server.listen(listener, key)
            if as_json:
                print_json({"url": url, "model": rag.model})
            else:
                show(f"Page      {url}\nOpenAI    {url}/v1\nAPI docs  {url}/docs")
            try:
                pause()
            finally:
                say("Finishing the running requests. Press Ctrl-C again to cut them short.")


def _share_heaps() -> None:
    """glibc gives each thread a heap that keeps what it frees, so memory would creep up as requests change threads."""
    import ctypes

    if sys.platform == "linux":
        m_arena_max = -8
        ctypes.CDLL(None).mallopt(m_arena_max, 1)


def _prepare(rag: "RagCache", demo: bool) -> None:
    """Loads what the first request would otherwise wait for."""
    from ragcache_app.server.documents import load_demo

    say(f"Loading {rag.model}.")
    rag.engine.warm_up()
    rag.complete("Hello", max_tokens=1, prefix_cache=False)
    if demo and not rag.status().documents:
        say("Computing the KV of the sample documents.")
        load_demo(rag)
    with suppress(InputError):  # another program's collection may have no known embedder, and chat needs none
        rag.search("Hello", 1)


def _key_from(file: Path) -> str:
    try:
        if not file.exists():
            made = secrets.token_urlsafe(24)
            with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
                new.write(f"{made}\n")
            say(f"Made the API key {made} and saved it in {file}. A browser takes it as the password.")
        if key := file.read_text(encoding="utf-8").strip():
            return key
    except (OSError, UnicodeError) as error:
        raise InputError(f"The key file {file} cannot be used ({error}): choose another.") from error
    raise InputError(f"The key file {file} is empty: write a key into it, or delete it to have one made.")
