"""Cuts an ingest short, and checks that the next run ends in a clean run's state.

    python -m benchmarks.crash [--kills 50] [--full 20] [--disk FOLDER]

An ingest is killed with SIGKILL at a random moment, or runs out of space at a random byte. FOLDER is an empty small
file system, such as a tmpfs of 32 MiB, which is really filled. Without it, a limit on file size makes the writes fail.

Trials take turns: a first ingest; an update that adds, edits, renames and deletes files; and that update with the
files put back before the next run. The model is tiny and random, so that storage is most of the run.
"""

import argparse
import logging
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from itertools import cycle
from pathlib import Path

import torch

import ragcache.checkpoint
import ragcache.knowledge.writer
import ragcache.store.disk
from ragcache import RagCache, StorageError
from ragcache_ingest import FolderSync
from tests.knowledge.support import CHUNK_SIZE, article, embed, files_with, found, held, paragraph, points
from tests.support import save_tiny_model

FIRST = {f"{n}.md": (n, n + 100, n + 200, 999) for n in range(12)}
SECOND = {
    **{f"{n}.md": FIRST[f"{n}.md"] for n in (0, 1)},
    **{f"{n}.md": (n, n + 300, n + 400) for n in range(2, 7)},
    "renamed.md": FIRST["7.md"],
    **{f"new-{n}.md": (n + 500, n + 600, 999) for n in range(4)},
}
SCENARIOS = [({}, FIRST, FIRST), (FIRST, SECOND, SECOND), (FIRST, SECOND, FIRST)]
"""The files before the run, during it, and at the next run."""
SEEDS = {seed for files in (FIRST, SECOND) for seeds in files.values() for seed in seeds}


class Rig:
    def __init__(self, scratch, disk):
        self.model = save_tiny_model(scratch / "model", num_hidden_layers=2)
        self.docs, self.kb, self.disk = scratch / "docs", (disk or scratch) / "kb", disk
        self._first = scratch / "first"
        self.clean = {}
        for files in (SECOND, FIRST):
            shutil.rmtree(self.kb, ignore_errors=True)
            self.write(files)
            self.ingest()
            self.clean[id(files)] = self.state()
        self.size = sum(file.stat().st_blocks * 512 for file in self.kb.rglob("*"))
        shutil.copytree(self.kb, self._first)

    def open(self):
        return RagCache(self.kb, model=self.model, embedder=embed, chunk_size=CHUNK_SIZE, dtype="float32")

    def write(self, files):
        shutil.rmtree(self.docs, ignore_errors=True)
        self.docs.mkdir()
        for name, seeds in files.items():
            (self.docs / name).write_text(article(*seeds))

    def ingest(self):
        with self.open() as rag:
            FolderSync(rag, [self.docs]).run()

    def state(self):
        """Read from the files as well as through the knowledge base, so that an orphan of any kind shows."""
        entries = len(list(self.kb.rglob("*.safetensors")))
        texts = {seed for seed in SEEDS if files_with(self.kb, paragraph(seed))}
        with self.open() as rag:
            usage = rag.ask("What?", k=40, policy="block", max_tokens=1).usage
            origins = {
                origin: {id: mark.partition("@")[0] for id, mark in marks.items()}
                for origin, marks in rag.origins().items()
            }
            return entries, texts, origins, points(rag), found(rag), held(rag), usage.reused_tokens

    def start(self, scenario, prepare=lambda: None):
        before, during, _ = scenario
        shutil.rmtree(self.kb)
        if before:
            shutil.copytree(self._first, self.kb)
        self.write(during)

        def run():
            prepare()
            try:
                self.ingest()
            except StorageError:
                sys.exit(3)

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        return process

    def check(self, scenario):
        """Returns how far the run had got."""
        before, during, after = scenario
        self.kb.mkdir(exist_ok=True)
        kept = shutil.copytree(self.kb, self._first.with_name("kept"))
        with self.open() as rag:
            visible, warm = found(rag), rag.status().kv.coverage == 1
        seen = Counter()
        for name in before | during:
            chunks = [text for document_id, text in visible if document_id == f"docs/{name}"]
            old, new = (sorted(map(paragraph, files.get(name, ()))) for files in (before, during))
            assert chunks in (old, new), f"{name} is in neither version"
            seen[chunks == new] += old != new
        shutil.rmtree(self.kb)
        shutil.move(kept, self.kb)  # looking has tidied it, which the next run must do itself
        self.write(after)
        self.ingest()
        assert self.state() == self.clean[id(after)], "the next run did not end in the clean state"
        if seen[False]:
            return "among the documents" if seen[True] else "before the first document"
        return "while closing" if warm else "during KV"


def kill(rig, count, rng):
    durations, stages = [], Counter()
    for scenario in SCENARIOS:
        process, start = rig.start(scenario), time.perf_counter()
        process.join()
        durations.append(time.perf_counter() - start)
    turns = cycle(zip(SCENARIOS, durations, strict=True))
    while stages.total() < count:
        scenario, duration = next(turns)
        process = rig.start(scenario)
        process.join(rng.uniform(0, duration))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        if process.exitcode:
            stages[rig.check(scenario)] += 1
    return stages


def fill(rig, count, rng):
    stages, turns = Counter(), cycle(SCENARIOS)
    while stages.total() < count:
        scenario = next(turns)
        room = int(4096 * (rig.size / 4096) ** rng.random())

        def shrink(room=room):
            if rig.disk:
                with (rig.disk / "ballast").open("wb") as ballast:
                    os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(rig.disk).free - room)
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room // 4, room // 4))

        process = rig.start(scenario, shrink)
        process.join()
        assert process.exitcode in (0, 3), "a full disk must end in a StorageError, or leave chunks without KV"
        if rig.disk:
            (rig.disk / "ballast").unlink()
        if (stage := rig.check(scenario)) != "while closing" or process.exitcode:
            stages[stage] += 1
    return stages


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--full", type=int, default=20)
    parser.add_argument("--disk", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    ragcache.checkpoint.Checkpoint = cache(ragcache.checkpoint.Checkpoint)
    ragcache.knowledge.writer._BATCH_DOCUMENTS = 4
    ragcache.store.disk.RESERVE = 0  # or KV would stop long before the disk is full
    with tempfile.TemporaryDirectory() as scratch:
        rig, rng = Rig(Path(scratch), arguments.disk), random.Random(0)
        for label, trials, count in (("kills", kill, arguments.kills), ("full disks", fill, arguments.full)):
            print(f"{count} {label}, all recovered from: {dict(trials(rig, count, rng))}", flush=True)


if __name__ == "__main__":
    main()
