"""The same questions through every interface, on a small knowledge base and on one ten times its size.

    python -m benchmarks.interfaces DATA [--backend URL] [--model M]

DATA holds `wiki/*.md` and `wiki-questions.jsonl`. Each time is a whole call that retrieves and gives one token, with
no prefix cache. Only the chunks that the questions retrieve get KV.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from llama_index.core.query_engine import RetrieverQueryEngine

import langchain_ragcache
import llama_index_ragcache
from ragcache import RagCache
from ragcache_app.server import Server
from ragcache_ingest import FolderSync

ARTICLES, QUESTIONS, K = (3, 30), 3, 16
OPTIONS = {"max_tokens": 1, "prefix_cache": False}


def report(name, call, inputs):
    seconds = []
    for one in inputs:
        started = time.perf_counter()
        call(one)
        seconds.append(time.perf_counter() - started)
    print(f"  {name:36}{1000 * statistics.median(seconds):9,.0f} ms", flush=True)


def command(*words, says=None):
    done = subprocess.run([Path(sys.executable).with_name("ragcache"), *map(str, words)], capture_output=True)
    assert says in done.stderr if says else done.returncode == 0, done.stderr


def pipelines(rag, remote):
    context = langchain_ragcache.RagCacheRetriever(rag=rag, k=K) | (
        lambda found: "\n\n".join(one.page_content for one in found)
    )
    prompt = ChatPromptTemplate.from_template("Answer from this context.\n\n{context}\n\nQuestion: {question}")
    model = langchain_ragcache.ChatRagCache(rag=rag, **OPTIONS)
    engine = RetrieverQueryEngine.from_args(
        llama_index_ragcache.RagCacheRetriever(rag, k=K), llm=llama_index_ragcache.RagCacheLLM(rag=rag, **OPTIONS)
    )
    return {
        "search, library": partial(rag.search, k=K),
        "ask, library, exact": partial(rag.ask, k=K, policy="exact", **OPTIONS),
        "ask, library": partial(rag.ask, k=K, **OPTIONS),
        "ask, LangChain": ({"context": context, "question": RunnablePassthrough()} | prompt | model).invoke,
        "ask, LlamaIndex": engine.query,
        "ask, HTTP": partial(remote.ask, k=K, **OPTIONS),
    }


def measure(folder, questions, model, backend):
    kb = folder / "kb"
    ask = partial(command, "ask", "--kb", kb, "-k", K, "--max-tokens", 1, "--backend", backend)
    with RagCache(kb, model=model, backend=backend, precompute="lazy") as rag, Server(rag) as server:
        rag.upsert("warm-up", "This loads the embedder.")
        report("ingest without KV", lambda sync: sync.run(), [FolderSync(rag, [folder / "docs"])])
        rag.precompute([hit.text for question in questions for hit in rag.search(question, K)])
        tokens = statistics.mean(rag.ask(question, K, **OPTIONS).usage.prompt_tokens for question in questions)
        print(f"  {rag.status().chunks:,} chunks, prompts of {tokens:,.0f} tokens")
        with RagCache(server.listen()) as remote:
            for name, call in pipelines(rag, remote).items():
                report(name, call, questions)
        report("ask, command, through the server", ask, questions)
        report("follow, library", RagCache.follow, [rag] * 3)
        spare = [f"docs/{file.name}" for file in sorted(folder.glob("docs/*"))[-2:]]
        report("remove, library", rag.remove, spare[:1])
    report("--help", command, ["--help"] * 3)
    report("status", partial(command, "status", "--kb"), [kb] * 3)
    report("search, one-shot command", partial(command, "search", "--kb", kb), questions[:1])
    report("ask, one-shot command", ask, questions[:1])
    if backend == "embedded":  # calibration always is; after its start, its cost is that of the prompts
        report(
            "calibrate, up to its first prompt",
            partial(command, "calibrate", "--minutes", 0, "--kb", says=b"Time ran out"),
            [kb],
        )
    report("remove, one-shot command", partial(command, "remove", "--kb", kb, "--backend", backend), spare[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--backend", default="embedded")
    given = parser.parse_args()
    rows = map(json.loads, (given.data / "wiki-questions.jsonl").read_text(encoding="utf-8").splitlines())
    firsts = {row["document"]: row["question"] for row in rows if row["split"] == "test"}
    files = sorted(given.data.glob("wiki/*.md"), key=lambda file: (file.name not in firsts, file.name))
    for count in ARTICLES:
        print(f"{count} articles")
        with TemporaryDirectory() as name:
            Path(name, "docs").mkdir()
            for file in files[:count]:
                shutil.copy(file, Path(name, "docs"))
            measure(Path(name), [firsts[file.name] for file in files[:QUESTIONS]], given.model, given.backend)


if __name__ == "__main__":
    main()
