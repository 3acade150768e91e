"""The cost of ingesting, apart from KV.

    python -m benchmarks.ingest pipeline FOLDER   reading, chunking and indexing, against LlamaIndex
    python -m benchmarks.ingest resync FOLDER     a sync of 10,000 unchanged files, against reading them; and `status`
    python -m benchmarks.ingest scale FOLDER      time and memory at one and ten times the size

FOLDER holds Markdown files, from which the corpora are made. On both sides the embedder's forward pass is replaced by
random vectors, and the time inside it and inside the Qdrant client is taken out. Our chunker still counts the default
embedder's tokens, and that time stays in.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from qdrant_client import QdrantClient

from ragcache import RagCache
from ragcache.knowledge.embedder import ModelEmbedder
from ragcache_ingest import FolderSync

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIMENSIONS = 384
QDRANT_CALLS = ("upsert", "upload_points", "retrieve", "scroll", "delete", "create_collection", "create_payload_index")


class Stopwatch:
    """Times a block, and within it the calls that are to be taken out."""

    def __init__(self):
        self.total = self.outside = 0.0

    @property
    def own(self):
        return self.total - self.outside

    def excluding(self, function):
        def timed(*arguments, **keywords):
            start = time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self.outside += time.perf_counter() - start

        return timed

    @contextmanager
    def running(self):
        patches = {name: self.excluding(getattr(QdrantClient, name)) for name in QDRANT_CALLS}
        embed = self.excluding(lambda _, texts: random_vectors(texts))
        with mock.patch.multiple(QdrantClient, **patches), mock.patch.object(ModelEmbedder, "passages", embed):
            start = time.perf_counter()
            yield
            self.total = time.perf_counter() - start


def random_vectors(texts):
    return np.random.default_rng(0).random((len(texts), DIMENSIONS), dtype=np.float32)


def write_corpus(source, folder, files, paragraphs):
    """Files of paragraphs drawn from `source`, each paragraph marked so that none occurs twice."""
    texts = [file.read_text(encoding="utf-8") for file in sorted(source.glob("*.md"))]
    pool = [paragraph for text in texts for paragraph in text.split("\n\n") if not paragraph.startswith("#")]
    rng = random.Random(0)
    for number in range(files):
        file = folder / f"part-{number // 100}" / f"{number}.md"
        file.parent.mkdir(parents=True, exist_ok=True)
        body = (f"{paragraph} ({number}.{index})" for index, paragraph in enumerate(rng.sample(pool, paragraphs)))
        file.write_text(f"# Note {number}\n\n" + "\n\n".join(body), encoding="utf-8")
    return folder


@contextmanager
def warm_cache(scratch, **settings):
    """An empty knowledge base whose models are loaded, by a text that shares no word with the corpus."""
    with RagCache(tempfile.mkdtemp(dir=scratch), model=MODEL, precompute="lazy", **settings) as rag:
        with Stopwatch().running():
            rag.upsert("warm-up", "zzzz " * 150)
        yield rag


def ours(corpus, scratch):
    watch = Stopwatch()
    with warm_cache(scratch) as rag, watch.running():
        report = FolderSync(rag, [corpus]).run()
    assert not report.errors, report.errors
    return watch


def llama_index(corpus, size, overlap):
    from llama_index.core import MockEmbedding, SimpleDirectoryReader
    from llama_index.core.ingestion import IngestionPipeline
    from llama_index.core.node_parser import SentenceSplitter
    from llama_index.core.storage.docstore import SimpleDocumentStore
    from llama_index.vector_stores.qdrant import QdrantVectorStore

    watch = Stopwatch()

    class Embedding(MockEmbedding):
        get_text_embedding_batch = watch.excluding(lambda self, texts, **_: random_vectors(texts).tolist())

    splitter = SentenceSplitter(chunk_size=size, chunk_overlap=overlap)
    splitter.split_text("Loads its tokenizers. " * 500)
    pipeline = IngestionPipeline(
        transformations=[splitter, Embedding(embed_dim=DIMENSIONS)],
        vector_store=QdrantVectorStore("chunks", client=QdrantClient(":memory:")),
        docstore=SimpleDocumentStore(),
        disable_cache=True,
    )
    with watch.running():
        pipeline.run(documents=SimpleDirectoryReader(corpus, recursive=True, filename_as_id=True).load_data())
    return watch


def pipeline(source, scratch):
    corpus = write_corpus(source, scratch / "corpus", files=100, paragraphs=15)
    for label, folder in (("the folder itself", source), ("100 files drawn from it", corpus)):
        megabytes = sum(file.stat().st_size for file in folder.rglob("*.md")) / 1e6
        own = statistics.median(ours(folder, scratch).own for _ in range(5))
        print(f"{label}, {megabytes:.1f} MB: ragcache {own:.3f} s")
        for size, overlap in ((256, 20), (1024, 200)):
            theirs = statistics.median(llama_index(folder, size, overlap).own for _ in range(5))
            print(f"  IngestionPipeline at {size}:{overlap} {theirs:.3f} s, {theirs / own:.1f} times as long")


def read_all(folder):
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(f"{parent}/{name}", "rb") as file:  # noqa: PTH123 (the quickest way is the fair baseline)
                file.read()


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def resync(source, scratch):
    corpus = write_corpus(source, scratch / "corpus", files=10_000, paragraphs=1)
    with warm_cache(scratch) as rag, Stopwatch().running():
        FolderSync(rag, [corpus]).run()
    with RagCache(rag.folder, precompute="lazy") as rag:
        assert FolderSync(rag, [corpus]).run().documents.unchanged == 10_000
        pairs = [(seconds(lambda: read_all(corpus)), seconds(FolderSync(rag, [corpus]).run)) for _ in range(7)]
    reading, syncing = map(statistics.median, zip(*pairs, strict=True))
    print(f"reading {reading:.3f} s; sync {syncing:.3f} s, {syncing / reading:.1f} times as long")
    for runs, *words in ((7, "status"), (3, "ingest", corpus, "--precompute", "lazy")):
        command = [Path(sys.executable).with_name("ragcache"), *words, "--kb", rag.folder]
        run = partial(subprocess.run, command, check=True, capture_output=True)
        print(
            f"`ragcache {words[0]}`, from start to exit: {statistics.median(seconds(run) for _ in range(runs)):.2f} s"
        )


def scale(source, scratch):
    for files in (100, 1000):
        corpus = write_corpus(source, scratch / f"corpus-{files}", files, paragraphs=6)
        watch = ours(corpus, scratch)
        with warm_cache(scratch) as rag, Stopwatch().running():
            tracemalloc.start()
            FolderSync(rag, [corpus]).run()
            kept, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        print(
            f"{files} files: {watch.own:.2f} s, and {watch.outside:.2f} s in Qdrant; "
            f"{(peak - kept) / 1e6:.0f} MB of working memory, {kept / 1e6:.0f} MB kept with local Qdrant's copy"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    runs = {run.__name__: run for run in (pipeline, resync, scale)}
    parser.add_argument("run", choices=runs)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs[arguments.run](arguments.folder, Path(scratch))


if __name__ == "__main__":
    main()
