"""Runs a sync whenever its folders change."""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

import watchfiles

from ragcache.errors import BackendError, StorageError
from ragcache_ingest.report import Problem, SyncReport
from ragcache_ingest.walk import is_private

log = logging.getLogger(__name__)

RESCAN_SECONDS = 30.0
"""A sync also runs this often: network shares send no events, and a missing root may come back."""
_TICK_MS = 200


def watch(
    paths: list[Path], run: Callable[[], SyncReport], stop: threading.Event | None = None
) -> Iterator[SyncReport]:
    """Call `run` now and after every change under `paths`, until `stop` is set.

    Yields the first report, and those that did something or whose errors differ. A failed run is logged and retried.
    """
    stop = stop or threading.Event()
    errors: list[Problem] | None = None
    while not stop.is_set():
        # A new watcher each time, since an editor may have replaced a watched file, or a deploy a watched folder.
        with closing(_events(paths, stop)) as events:
            next(events, None)  # it is listening now, so no change during the run is missed
            try:
                report = run()
            except (BackendError, StorageError) as error:
                log.warning("The sync failed and will be tried again: %s", error)
            else:
                counts = report.documents
                if (
                    report.errors != errors
                    or counts.added
                    or counts.updated
                    or counts.removed
                    or report.computed_tokens
                ):
                    yield report
                errors = report.errors
            deadline = time.monotonic() + RESCAN_SECONDS
            any(changed or time.monotonic() > deadline for changed in events)


def _events(paths: list[Path], stop: threading.Event) -> Generator[bool, None, None]:
    """At every tick, whether something that a sync reads has changed."""
    roots = [Path(os.path.realpath(path)) for path in paths]
    present = [root for root in roots if os.path.lexists(root)]
    try:
        for changes in watchfiles.watch(
            *present,
            watch_filter=None,
            stop_event=stop,
            rust_timeout=_TICK_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            relevant = any(not is_private(Path(path), root) for _, path in changes for root in present)
            yield relevant or present != [root for root in roots if os.path.lexists(root)]
    except (OSError, RuntimeError) as error:  # such as the system's limit on watches
        log.warning("Changes are noticed only every %d seconds: %s", RESCAN_SECONDS, error)
        while not stop.wait(_TICK_MS / 1000):
            yield False
