"""Tells whether a file has changed by its content, never by its timestamp alone."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from typing import Any

from ragcache_ingest.readers import check_file

READERS_VERSION = 1
"""Raise it when a reader's output changes, and every file is read again."""
_SETTLED_NS = 2 * 10**9  # a file changed more recently could change again within the same timestamp


def seen_after(fingerprint: str, moment_ns: int) -> bool:
    seen = fingerprint.partition("@")[2]
    return seen.isdecimal() and int(seen) > moment_ns + _SETTLED_NS


class Fingerprints:
    """A fingerprint is a hash of a file's bytes and of the metadata given to it, `@`, and when it was first seen."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._salt = json.dumps([READERS_VERSION, metadata], sort_keys=True, default=str).encode()
        self._seen: dict[str, tuple[tuple[int, ...], str]] = {}

    def read(self, path: str, known: str | None = None) -> tuple[str, bytes | None]:
        """The file's fingerprint, and its bytes unless the fingerprint is `known`.

        A file that this object has read before, and that nothing has touched since, is not read again.
        """
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each file doubles the time)
            stat = os.fstat(file.fileno())
            state = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            if known and self._seen.get(path) == (state, known):
                return known, None
            check_file(path, stat.st_size)
            data = file.read()
        digest = hashlib.sha256(self._salt)
        digest.update(data)
        content = digest.hexdigest()[:32]
        fingerprint = known if known and known.startswith(content) else f"{content}@{time.time_ns()}"
        if time.time_ns() - stat.st_ctime_ns > _SETTLED_NS:
            self._seen[path] = state, fingerprint
        return fingerprint, None if fingerprint == known else data
