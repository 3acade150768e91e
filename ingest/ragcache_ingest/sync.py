"""Makes a knowledge base match folders and files."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ragcache.errors import InputError
from ragcache.interface import Interface
from ragcache.knowledge.records import Document, Progress
from ragcache_ingest.fingerprints import Fingerprints, seen_after
from ragcache_ingest.readers import UnreadableFileError, format_of, read_file
from ragcache_ingest.readers.pdf import SCANNED_PAGES
from ragcache_ingest.report import Problem, SyncReport, printable
from ragcache_ingest.roots import Origins, Root, enclosed, inherited, locate, name_in_use, within
from ragcache_ingest.walk import Globs, Listing, id_part, walk


@dataclass
class _Job:
    """One root's share of a run."""

    root: Root
    files: dict[str, str] = field(default_factory=dict)
    """Paths on disk, by document id."""
    known: dict[str, str] = field(default_factory=dict)
    """Fingerprints, by document id."""
    moving: set[str] = field(default_factory=set)
    """Documents that still have the root's old place as their origin."""
    gone: list[str] = field(default_factory=list)
    twins: dict[str, str] = field(default_factory=dict)
    """Paths on disk, by the ids that they have under roots inside this one."""


class FolderSync:
    """Each `run` adds, updates and removes documents so that they match `paths`. Not thread-safe.

    `name` replaces the one path's own name in its ids. `moved` lets a path take over its name from another place.
    Documents that `include` does not match are left as they are; those that `exclude` matches are removed.
    """

    def __init__(
        self,
        index: Interface,
        paths: Sequence[str | os.PathLike[str]],
        *,
        name: str | None = None,
        moved: bool = False,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(paths, str):
            raise InputError("Pass a list of paths, not one string.")
        if name is not None and len(paths) != 1:
            raise InputError("A name goes with exactly one path: ingest the paths one at a time.")
        self.paths = [Path(path) for path in paths]
        self._index = index
        self._name = name
        self._moved = moved
        self._include, self._exclude = Globs(include), Globs(exclude)
        self._metadata = dict(metadata or {})
        self._fingerprints = Fingerprints(self._metadata)

    def run(
        self,
        *,
        dry_run: bool = False,
        on_file: Callable[[int, int], None] | None = None,
        progress: Progress | None = None,
    ) -> SyncReport:
        """A path or file that fails is reported and keeps its documents. `on_file` gets files done and in all."""
        report = SyncReport()
        jobs = self._jobs(report)
        if not jobs:
            return report
        gone = [document_id for job in jobs for document_id in job.gone]
        documents = self._changed(jobs, report, dry_run, on_file)
        changes = self._index.sync(documents, gone, dry_run=dry_run, progress=progress)
        report.documents.added, report.documents.updated = changes.added, changes.updated
        report.documents.unchanged += changes.unchanged
        report.documents.removed = changes.removed
        report.computed_chunks = changes.computed_chunks
        report.computed_tokens = changes.computed_tokens
        report.computed_bytes = changes.computed_bytes
        report.cold_chunks = changes.cold_chunks
        failed = {problem.path for problem in report.errors}
        if twins := [twin for job in jobs for twin, path in job.twins.items() if printable(path) not in failed]:
            report.documents.removed += len(twins) if dry_run else self._index.remove(*twins)
        if dry_run:
            report.planned.update(dict.fromkeys(gone + twins, "remove"))
        return report

    def _jobs(self, report: SyncReport) -> list[_Job]:
        origins = self._index.origins()
        jobs: list[_Job] = []
        for path in sorted(self.paths, key=lambda path: os.path.realpath(path).count(os.sep)):  # outer paths first
            try:
                root = locate(path, self._name, origins)
                if any(root.start.is_relative_to(job.root.start) for job in jobs):
                    continue
                for job in jobs:
                    if job.root.name == root.name and job.root.path != root.path:
                        raise name_in_use(root.name, job.root.origin)
                jobs.append(self._job(root, origins, report))
            except (OSError, InputError) as error:
                report.fail(str(path), error)
        return jobs

    def _job(self, root: Root, origins: Origins, report: SyncReport) -> _Job:
        job = _Job(root, known=origins.get(root.origin, {}))
        listing = self._list(root)
        for relative, path in listing.files:
            document_id = root.document_id(relative)
            if not self._included(document_id):
                continue
            if format_of(path) is None and path != str(root.start):
                report.unsupported += 1
            elif job.files.setdefault(document_id, path) != path:
                report.fail(path, "Its name differs from another's only in how accents are composed: rename it.")
        job.moving = set(inherited(root, origins, self._moved, lambda marks: self._holds_all(job, marks)))
        for _, path, error in listing.unreadable:
            report.fail(path, error)
        job.gone = self._gone(job, listing, report)
        job.moving.difference_update(job.gone)
        job.twins = {inner: job.files[own] for inner, own in enclosed(root, origins) if own in job.files}
        return job

    def _gone(self, job: _Job, listing: Listing, report: SyncReport) -> list[str]:
        """The documents whose files were deleted, as opposed to being out of reach."""
        root = job.root
        kept = [root.document_id(relative) for relative, _, _ in listing.unreadable]
        absent = [document_id for document_id in (*job.known, *job.moving) if document_id not in job.files]
        for relative, path, changed in listing.empty:
            place = root.document_id(relative)
            # Deleting a file changes its folder. One that is empty and older than its files is a bare mount point.
            if any(within(id, place) and seen_after(job.known.get(id, ""), changed) for id in absent):
                kept.append(place)
                report.fail(path, f"It looks like a share that is not mounted. Mount it, or remove {place}/.")
        return [
            document_id
            for document_id in absent
            if (not root.under or within(document_id, root.document_id(root.under)))
            and self._included(document_id)
            and not any(within(document_id, place) for place in kept)
        ]

    def _list(self, root: Root) -> Listing:
        if root.start.is_file():
            excluded = self._exclude.match(root.under or id_part(root.start.name))
            return Listing([] if excluded else [(root.under, str(root.start))])
        listing = walk(root.path, root.under, root.start, self._exclude)
        for _, path, error in listing.unreadable:
            if path == str(root.start):
                raise error
        return listing

    def _included(self, document_id: str) -> bool:
        return not self._include or self._include.match(document_id.partition("/")[2] or document_id)

    def _holds_all(self, job: _Job, fingerprints: dict[str, str]) -> bool:
        return fingerprints.keys() <= job.files.keys() and all(
            self._fingerprints.read(job.files[document_id], fingerprint)[1] is None
            for document_id, fingerprint in fingerprints.items()
        )

    def _changed(
        self, jobs: list[_Job], report: SyncReport, dry_run: bool, on_file: Callable[[int, int], None] | None
    ) -> Iterator[Document]:
        done, total = 0, sum(len(job.files) for job in jobs)
        for job in jobs:
            for document_id, path in job.files.items():
                if document := self._read(job, document_id, path, report):
                    if dry_run:
                        known = document_id in job.known or document_id in job.moving
                        report.planned[document_id] = "update" if known else "add"
                    job.moving.discard(document_id)
                    yield document
                done += 1
                if on_file:
                    on_file(done, total)
            for document_id in job.moving:  # not read this time, but they move with their root
                if stored := self._index.document(document_id):
                    report.documents.unchanged -= 1  # the index will count it, though no file was found unchanged
                    yield replace(stored, origin=job.root.origin)

    def _read(self, job: _Job, document_id: str, path: str, report: SyncReport) -> Document | None:
        try:
            fingerprint, data = self._fingerprints.read(path, job.known.get(document_id))
            if data is None:
                report.documents.unchanged += 1
                return None
            document = read_file(path, data)
        except (OSError, UnreadableFileError) as error:
            report.fail(path, error)
            return None
        if pages := document.metadata.get(SCANNED_PAGES):
            report.warnings.append(Problem(printable(path), f"{pages} of its pages have no text layer: run OCR on it."))
        metadata = {**document.metadata, **self._metadata}
        return replace(
            document, document_id=document_id, metadata=metadata, origin=job.root.origin, fingerprint=fingerprint
        )
