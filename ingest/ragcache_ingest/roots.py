"""A root is a folder or file that is synced. Its name opens the ids of its documents, and its place is their origin."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ragcache.errors import InputError
from ragcache.knowledge.names import STATE_FILE
from ragcache_ingest.report import printable
from ragcache_ingest.walk import id_part, is_private

Origins = dict[str, dict[str, str]]
"""For each origin, the fingerprints of its documents by id."""


@dataclass(frozen=True)
class Root:
    name: str
    path: Path
    start: Path
    """What is synced this time: `path`, or something inside it."""

    @property
    def origin(self) -> str:
        return printable(str(self.path))

    @property
    def under(self) -> str:
        return "" if self.start == self.path else id_part(self.start.relative_to(self.path).as_posix())

    def document_id(self, relative: str) -> str:
        return f"{self.name}/{relative}" if relative else self.name


def within(document_id: str, place: str) -> bool:
    return document_id == place or document_id.startswith(place + "/")


def locate(given: Path, name: str | None, origins: Origins) -> Root:
    """A path keeps the name that it had before, and a path inside a known root is part of that root."""
    path = Path(os.path.realpath(given, strict=True))
    if (path / STATE_FILE).exists():
        raise InputError("It is a knowledge base: keep the documents in another folder than --kb.")
    if name is None:
        for known in (path, *path.parents):
            if (documents := origins.get(printable(str(known)))) and not is_private(path, known):
                return Root(next(iter(documents)).partition("/")[0], known, path)
    name = id_part(name or Path(os.path.normpath(given.absolute())).name)
    if not name.strip() or "/" in name:
        raise InputError("Give it a name without slashes, with --name.")
    return Root(name, path, path)


def inherited(root: Root, origins: Origins, moved: bool, holds_all: Callable[[dict[str, str]], bool]) -> list[str]:
    """The documents that came under this root's name from another place, and now pass to it.

    That takes the user's word, unless the old place is gone and the new one `holds_all` of them unchanged.
    """
    found: list[str] = []
    for origin, documents in origins.items():
        if origin != root.origin and (named := {id: mark for id, mark in documents.items() if within(id, root.name)}):
            if not moved and (os.path.lexists(origin) or not holds_all(named)):
                raise name_in_use(root.name, origin)
            found += named
    return found


def enclosed(root: Root, origins: Origins) -> Iterator[tuple[str, str]]:
    """The documents of other roots that lie inside this one: each one's id, and the id that it would have here."""
    for origin, documents in origins.items():
        if origin != root.origin and Path(origin).is_relative_to(root.origin):
            place = root.document_id(id_part(Path(origin).relative_to(root.origin).as_posix()))
            yield from ((id, place + "".join(id.partition("/")[1:])) for id in documents if not within(id, root.name))


def name_in_use(name: str, origin: str) -> InputError:
    return InputError(
        f"The name {name} is in use by {origin}: give this one another with --name, or say that it has --moved."
    )
