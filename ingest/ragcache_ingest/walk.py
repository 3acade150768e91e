"""Which files under a folder are to be read."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from ragcache.errors import InputError
from ragcache.knowledge.names import STATE_FILE
from ragcache_ingest.report import printable

_SKIPPED_NAMES = {"CVS", "_darcs", "__MACOSX"}


def id_part(name: str) -> str:
    """One spelling for a file's name, however its accents were composed."""
    return name if name.isascii() else unicodedata.normalize("NFC", printable(name))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _SKIPPED_NAMES  # Office marks an open file with ~$


def is_private(path: Path, root: Path) -> bool:
    """Whether `path` is outside `root`, hidden, or part of a knowledge base."""
    if not path.is_relative_to(root):
        return True
    parts = path.relative_to(root).parts
    folders = (root.joinpath(*parts[: depth + 1]) for depth in range(len(parts)))
    return any(map(is_hidden, parts)) or any(os.path.lexists(folder / STATE_FILE) for folder in folders)


class Globs:
    """Patterns as in `.gitignore`, relative to the root, with upper and lower case alike."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._empty = not patterns
        try:
            self._spec = GitIgnoreSpec.from_lines(id_part(pattern).lower() for pattern in patterns)
        except ValueError as error:
            raise InputError(f"A glob is not valid ({error}): write it as in .gitignore.") from error

    def __bool__(self) -> bool:
        return not self._empty

    def match(self, relative: str) -> bool:
        return not self._empty and self._spec.match_file(relative.lower())


@dataclass
class Listing:
    files: list[tuple[str, str]] = field(default_factory=list)
    """For each file: its path under the root as ids spell it, and its path on disk."""
    unreadable: list[tuple[str, str, OSError]] = field(default_factory=list)
    """The same for what could not be looked into."""
    empty: list[tuple[str, str, int]] = field(default_factory=list)
    """The same for folders that hold nothing at all, with the time of their last change in nanoseconds."""


def walk(root: Path, under: str, start: Path, exclude: Globs) -> Listing:
    """List the regular files from `start`, which is `root` or lies at `under` below it.

    Links to folders are not followed: what they lead to is either outside the root, or listed where it is.
    """
    listing = Listing()
    folders = [(f"{under}/" if under else "", str(start))]
    while folders:
        prefix, folder = folders.pop()
        try:
            with os.scandir(folder) as found:
                entries = sorted(found, key=lambda entry: entry.name)
            if not entries:
                listing.empty.append((prefix.rstrip("/"), folder, Path(folder).stat().st_ctime_ns))
        except OSError as error:
            listing.unreadable.append((prefix.rstrip("/"), folder, error))
            continue
        if any(entry.name == STATE_FILE for entry in entries):
            continue
        for entry in entries:
            if is_hidden(entry.name):
                continue
            relative = prefix + id_part(entry.name)
            try:
                if entry.is_dir(follow_symlinks=False):
                    if not exclude.match(relative + "/"):
                        folders.append((relative + "/", entry.path))
                elif not exclude.match(relative) and _is_own_file(entry, root, exclude):
                    listing.files.append((relative, entry.path))
            except OSError as error:
                listing.unreadable.append((relative, entry.path, error))
    return listing


def _is_own_file(entry: os.DirEntry[str], root: Path, exclude: Globs) -> bool:
    if entry.is_symlink():
        target = Path(os.path.realpath(entry.path))
        if is_private(target, root) or exclude.match(id_part(target.relative_to(root).as_posix())):
            return False
    return entry.is_file()  # raises for a file that is out of reach, which `Path.is_file` takes for a deleted one
