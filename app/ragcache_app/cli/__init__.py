"""The `ragcache` command. Commands import what is heavy when they run, so that `--help` is quick."""

import atexit
import gc
import logging
import os
import signal
import sys

import typer

from ragcache.errors import RagCacheError
from ragcache_app.cli import ask, calibrate, documents, measure, serve
from ragcache_app.cli.common import exit_status, say

app = typer.Typer(
    help="RAG that answers sooner: each chunk's KV cache is computed at ingest and fused at query time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(documents.ingest)
app.command()(documents.follow)
app.command()(documents.search)
app.command()(documents.remove)
app.command()(documents.pin)
app.command()(documents.status)
app.command()(ask.ask)
app.command()(ask.demo)
app.command()(serve.serve)
app.command()(calibrate.calibrate)
app.command()(measure.bench)
app.command()(measure.check)


def main() -> None:
    """`run`, in a process of its own. Collecting the libraries' objects would cost a second at each end."""
    gc.set_threshold(100_000)
    status = 1
    atexit.register(lambda: os._exit(status))  # runs once threads have ended and later handlers have run
    try:
        run()
    except SystemExit as ending:
        status = int(ending.code or 0)
    sys.stdout.flush()


def run() -> None:
    """Always exits: with 0 when done, 1 if some input or service failed, 2 on wrong use."""
    logging.basicConfig(format="%(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as cleanly as for Ctrl-C
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except RagCacheError as error:
        say(f"Error: {' '.join(str(error).split())}")
        sys.exit(exit_status(error))
