"""What the examples share: a made-up ferry company's handbook, and the embedding model that a pipeline would have."""

from functools import cache

from sentence_transformers import SentenceTransformer

from ragcache_app.demo import questions

PASSAGES = questions()[0].passages
QUESTION = "Where is lost property kept?"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

_load = cache(SentenceTransformer)


def embed(texts):
    return _load(EMBEDDER).encode(texts).tolist()


def report(text, usage):
    print(text)
    line = "{reused_tokens} of {prompt_tokens} prompt tokens reused, {recomputed_tokens} recomputed, in {ttft_ms} ms"
    print(line.format(**usage))
