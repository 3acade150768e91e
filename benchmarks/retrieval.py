"""How often the answer is within a fixed budget of retrieved tokens: our chunks against LlamaIndex's.

    python -m benchmarks.retrieval DATA [--split test] [--splitter 256:20 --splitter 1024:200]

DATA holds `wiki/*.md` and `wiki-questions.jsonl`. Both sides use the same embedder and exact cosine search. Chunks
fill the budget in rank order, and the last is cut to fit, so that no chunk size gains from the rounding. An answer
counts only in a chunk of its own article.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from llama_index.core.node_parser import SentenceSplitter
from transformers import AutoTokenizer

from ragcache.knowledge.cutting import cut
from ragcache.knowledge.embedder import ModelEmbedder
from ragcache.settings import DEFAULT_EMBEDDER, DEFAULT_MODEL, Settings
from ragcache_ingest import read_file

BUDGETS = (512, 1024, 2048)


def our_chunks(files, embedder, size):
    documents = [read_file(file.name, file.read_bytes()) for file in files]
    return [(d.document_id, piece.chunk.text) for d in documents for piece in cut(d, size, embedder.reads_whole)]


def splitter_chunks(files, size, overlap):
    splitter = SentenceSplitter(chunk_size=size, chunk_overlap=overlap)
    return [(file.name, text) for file in files for text in splitter.split_text(file.read_text(encoding="utf-8"))]


def tokens_to_answer(chunks, questions, question_vectors, embedder, tokenizer):
    """For each question, how many retrieved tokens are read up to the end of its answer."""
    texts = [text for _, text in chunks]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    starts = [[start for start, _ in offsets] for offsets in encoded]
    ranks = np.argsort(-question_vectors @ embedder.passages(texts).T, axis=1)
    needed = np.full(len(questions), np.inf)
    for row, question in enumerate(questions):
        read = 0
        for index in ranks[row]:
            document, text = chunks[index]
            ends = [text.find(answer) + len(answer) for answer in question["answers"] if answer in text]
            if ends and document == question["document"]:
                needed[row] = read + np.searchsorted(starts[index], min(ends))
                break
            read += len(starts[index])
            if read > max(BUDGETS):
                break
    return needed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test", choices=["tune", "test"])
    parser.add_argument("--chunk-size", type=int, default=Settings().chunk_size, help="ours, in characters")
    parser.add_argument("--splitter", action="append", metavar="TOKENS:OVERLAP", help="default: 256:20 and 1024:200")
    arguments = parser.parse_args()

    files = sorted((arguments.data / "wiki").glob("*.md"))
    lines = (arguments.data / "wiki-questions.jsonl").read_text(encoding="utf-8").splitlines()
    questions = [question for question in map(json.loads, lines) if question["split"] == arguments.split]
    embedder, tokenizer = ModelEmbedder(DEFAULT_EMBEDDER), AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    question_vectors = embedder.passages([question["question"] for question in questions])

    print(
        f"{len(questions):,} {arguments.split} questions. In brackets: ours minus this, with its paired 95% interval."
    )
    chunks = our_chunks(files, embedder, arguments.chunk_size)
    ours = tokens_to_answer(chunks, questions, question_vectors, embedder, tokenizer)
    shares = "  ".join(f"{budget}: {np.mean(ours <= budget):.1%}" for budget in BUDGETS)
    print(f"ragcache, {len(chunks):,} chunks  {shares}", flush=True)
    for setting in arguments.splitter or ["256:20", "1024:200"]:
        chunks = splitter_chunks(files, *map(int, setting.split(":")))
        theirs = tokens_to_answer(chunks, questions, question_vectors, embedder, tokenizer)
        cells = []
        for budget in BUDGETS:
            gain = 100.0 * (ours <= budget) - 100.0 * (theirs <= budget)
            margin = 1.96 * gain.std(ddof=1) / len(gain) ** 0.5
            cells.append(f"{budget}: {np.mean(theirs <= budget):.1%} ({gain.mean():+.1f} +/- {margin:.1f})")
        print(f"SentenceSplitter {setting}, {len(chunks):,} chunks  {'  '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
