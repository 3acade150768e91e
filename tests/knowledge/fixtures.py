"""Fixtures for the tests of both the knowledge base and ingest."""

from functools import cache

import pytest

from ragcache import RagCache
from ragcache.checkpoint import Checkpoint
from tests.knowledge.support import CHUNK_SIZE, embed

_checkpoint = cache(Checkpoint)  # loading the tokenizer would be most of every test's time


@pytest.fixture
def open_rag(tmp_path, tiny_model, monkeypatch):
    """Opens knowledge bases on the tiny model, and closes them after the test."""
    monkeypatch.setattr("ragcache.checkpoint.Checkpoint", _checkpoint)
    opened = []

    def open_(folder="kb", **settings):
        defaults = {"model": tiny_model, "embedder": embed, "chunk_size": CHUNK_SIZE, "dtype": "float32"}
        opened.append(RagCache(tmp_path / folder, **defaults | settings))
        return opened[-1]

    yield open_
    for rag in opened:
        rag.close()
