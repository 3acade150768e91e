"""What the tests of the write side share."""

import os
import re
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from ragcache.knowledge.cutting import span_of
from tests.support import passage

DATA = Path(os.environ["RAGCACHE_TEST_DATA"]) if os.environ.get("RAGCACHE_TEST_DATA") else None
"""A folder with `documents/` and `qdrant-openapi-*.json`."""
needs_data = pytest.mark.skipif(DATA is None, reason="set RAGCACHE_TEST_DATA")

CHUNK_SIZE = 200


def embed(texts, salt=""):
    """A bag of words and word pairs: quick, and a text is nearest to itself."""
    vectors = np.full((len(texts), 64), 1e-3, dtype=np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        words = re.findall(r"\w+", text.lower())
        for term in (*words, *map(" ".join, pairwise(words))):
            code = zlib.crc32(term.encode() + salt.encode()) * 2654435761 >> 16
            vector[code % 64] += 1 if code & 64 else -1
    return vectors


def paragraph(seed):
    """Over half of `CHUNK_SIZE`, so that each paragraph of an `article` is one chunk."""
    return f"{seed}: {passage(seed, 40)[:140].rstrip()}."


def article(*seeds):
    return "\n\n".join(map(paragraph, seeds))


def spans(*seeds):
    return {span_of(paragraph(seed)) for seed in seeds}


def held(rag):
    return set(rag.engine.held())


def found(rag, **filter):
    """Every chunk that a search can find, as sorted pairs of document id and text."""
    return sorted((hit.document_id, hit.text) for hit in rag.search("anything", 1000, filter))


def points(rag):
    """Every chunk that Qdrant stores, whether or not a search can find it."""
    return sorted((chunk.document_id, chunk.text) for _, chunk in rag._base.owners.scan())


def chat(rag, *texts):
    content = "Read this.\n\n" + "\n\n".join(texts) + "\n\nWhat is it about?"
    return rag.chat([{"role": "user", "content": content}], policy="block", max_tokens=1, prefix_cache=False).usage


def finish_background(rag):
    rag._base.upkeep._worker.submit(lambda: None).result()


def files_with(folder, text):
    return [file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]
