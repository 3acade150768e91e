"""Prefill throughput under load: `auto` against plain requests, with the radix cache on, on one SGLang server.

    make .venv-sglang/installed
    python -m benchmarks.throughput FOLDER_OF_MARKDOWN

Each prompt draws its chunks from a Zipf distribution over all chunks of the folder, and asks for one token.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from ragcache import Document, RagCache
from ragcache.knowledge.chunker import split
from ragcache.options import Options
from ragcache.prompt.rag import rag_messages
from ragcache.prompt.recognise import Recogniser
from tests.sglang.server import PLUGIN, benchmark_server
from tests.support import SMALL_MODEL, word_vectors


def retrievals(folder, count, k):
    texts = [path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.md"))]
    chunks = [chunk for text in texts for chunk in split(text, 1000, lambda _: True) if len(chunk) > 200]
    rng = np.random.default_rng(0)
    weights = rng.permutation(1 / np.arange(1, len(chunks) + 1))
    draws = [rng.choice(len(chunks), k, replace=False, p=weights / weights.sum()) for _ in range(count)]
    return [[chunks[at] for at in draw] for draw in draws]


def under_load(calls, concurrency):
    """The seconds that all calls took, and that each took."""

    def timed(call):
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        each = list(pool.map(timed, calls))
    return time.perf_counter() - started, each


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="bfloat16", help="float32 for a CPU without bfloat16.")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("-k", type=int, default=6)
    options = parser.parse_args()
    model = snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    found = retrievals(options.folder, options.prompts, options.k)
    prompts = [rag_messages(f"What happened in {1900 + number}?", chunks) for number, chunks in enumerate(found)]
    distinct = sorted({chunk for chunks in found for chunk in chunks})

    with (
        tempfile.TemporaryDirectory() as name,
        benchmark_server(model, Path(name), options.dtype, *PLUGIN) as server,
    ):

        def cold(folder):
            rag = RagCache(
                Path(name, folder), embedder=word_vectors, precompute="lazy", chunk_size=4000, **server.settings
            )
            rag.upsert_many(Document(str(number), text, sections=[]) for number, text in enumerate(distinct))
            rag.chat([{"role": "user", "content": "Hello."}], max_tokens=1)
            return rag

        with cold("interleaved") as rag:
            tokens = [rag.engine.prompts.build(prompt, Options(), Recogniser()).tokens.ids for prompt in prompts]
            total = sum(map(len, tokens))
            print(f"{len(prompts)} prompts of {total // len(prompts):,} tokens, {len(distinct)} distinct chunks")
            seconds, _ = under_load([lambda: list(rag.chat_many(prompts, max_tokens=1))], 1)
            print(f"Cold batch, interleaved: {total / seconds:,.0f} tokens/s", flush=True)
            rag.precompute(distinct)
            for concurrency in (8, 16, 32):
                server.post("/flush_cache", {}).raise_for_status()
                plain = [partial(server.generate, ids, new_tokens=1) for ids in tokens]
                fused = [partial(rag.chat, prompt, max_tokens=1) for prompt in prompts]
                runs = {"plain": under_load(plain, concurrency), "auto": under_load(fused, concurrency)}
                for label, (seconds, each) in runs.items():
                    p50, p99 = np.percentile(each, [50, 99])
                    rate = f"{total / seconds:6,.0f} tokens/s, {runs['plain'][0] / seconds:.2f}x"
                    print(f"Concurrency {concurrency:2} {label:5} {rate}, p50 {p50:.1f} s, p99 {p99:.1f} s", flush=True)
        with cold("separate") as rag:
            seconds, _ = under_load([partial(rag.chat, prompt, max_tokens=1) for prompt in prompts], 32)
            print(f"Cold batch, as separate calls: {total / seconds:,.0f} tokens/s", flush=True)
            rag.remove(*map(str, range(len(distinct))))


if __name__ == "__main__":
    main()
