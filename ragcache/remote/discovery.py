"""Finds the running process that a folder or a URL leads to."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ragcache.errors import InputError, LockedError
from ragcache.remote import door
from ragcache.remote.client import RemoteRagCache

DECISIVE_SETTINGS = (
    *("model", "chat_template", "backend", "embedder", "qdrant", "collection"),
    *("chunk_size", "precompute", "follow_grace"),
)
"""A caller cannot have these differ from the owner's. The others, such as budgets, are the owner's affair."""


def as_url(place: str | os.PathLike[str]) -> str | None:
    """`Path` folds the two slashes into one, so either will do."""
    found = re.fullmatch("(https?):/+(.*)", os.fspath(place))
    return f"{found[1]}://{found[2]}" if found else None


def find_owner(place: str | os.PathLike[str], arguments: Mapping[str, Any]) -> RemoteRagCache | None:
    """None if `place` is a folder that nobody serves. `arguments` are those of `RagCache`."""
    given = {name: value for name, value in arguments.items() if value is not None}
    key, folder = given.pop("api_key", None), Path(place).expanduser()
    target: str | Path | None = as_url(place)
    with suppress(OSError):  # such as another user's folder, which opening it will report
        target = target or (folder if door.answers(folder) else None)
    if target is None:
        return None
    owner = RemoteRagCache(target, key)
    try:
        if name := _disagreement(owner, given):
            raise LockedError(
                f"{target} is served with another {name}: leave that out, or stop the server or --watch that has it."
            )
    except BaseException:
        owner.close()
        raise
    return owner


def _disagreement(owner: RemoteRagCache, given: dict[str, Any]) -> str | None:
    from ragcache.knowledge.opening import read_settings

    if given.pop("switch_model", False):
        return "model"
    for name in ("embedder", "qdrant"):
        if not isinstance(given.get(name, ""), str | os.PathLike):
            raise InputError(f"A running server cannot use this process's {name}: leave that out.")
    wanted = read_settings(given).model_dump(exclude_unset=True)
    return next((name for name in DECISIVE_SETTINGS if name in wanted and wanted[name] != owner.served[name]), None)
