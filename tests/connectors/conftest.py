import itertools
from contextlib import ExitStack

import pytest

from ragcache import Document, RagCache
from tests.connectors.support import TEXTS, TOOL_TEMPLATE, hashed_words


@pytest.fixture
def make_rag(tmp_path, tiny_model):
    """Opens empty knowledge bases on the tiny model, and closes them after the test."""
    numbers = itertools.count()
    with ExitStack() as opened:

        def make(folder=None, **overrides):
            settings = {"model": tiny_model, "embedder": hashed_words, "dtype": "float32"} | overrides
            return opened.enter_context(RagCache(folder or tmp_path / f"kb{next(numbers)}", **settings))

        yield make


@pytest.fixture(scope="module")
def rag(tmp_path_factory, tiny_model):
    """Holds the demo's documents, and has a chat template with tools. Tests leave its documents as they are."""
    settings = {"model": tiny_model, "embedder": hashed_words, "chat_template": TOOL_TEMPLATE, "dtype": "float32"}
    with RagCache(tmp_path_factory.mktemp("kb"), **settings) as rag:
        rag.upsert_many(Document(name, text, {"source": name}) for name, text in TEXTS.items())
        yield rag
