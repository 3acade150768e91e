"""A scripted model, and what several of the connectors' test files share."""

import json
import os
import re
from contextlib import closing
from pathlib import Path
from zlib import crc32

import pytest
from pydantic import BaseModel

from ragcache.fusion.plan import Reuse
from ragcache_app.demo import DOCUMENTS

EXAMPLES = Path(__file__).parents[2] / "examples"
TOOL_TEMPLATE = (EXAMPLES / "smollm2_tools.jinja").read_text()
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEXTS = {file.name: file.read_text(encoding="utf-8") for file in sorted(DOCUMENTS.glob("*.md"))}
QUESTION = "Where is lost property kept?"

FUSED = {"policy": "qcfuse", "ratio": 0.15, "prefix_cache": False, "max_tokens": 2}
"""Without the prefix cache, every token that is not fresh belongs to a stored chunk."""

large = pytest.mark.skipif(os.environ.get("RAGCACHE_TEST_LARGE") != "1", reason="set RAGCACHE_TEST_LARGE=1 (7 GB)")


class Ferry(BaseModel):
    """A vessel."""

    name: str
    cars: int


def script(monkeypatch, engine, *replies):
    """Makes the model say `replies` in turn, token by token. Its prompts are still prefilled and fused for real."""
    generate, tokeniser, remaining = engine.backend.generate, engine.prompts.tokeniser, iter(replies)

    def scripted(request, cancelled):
        with closing(generate(request, cancelled)) as events:
            yield next(event for event in events if isinstance(event, Reuse))
        tokens = [*tokeniser.prompt(next(remaining)).ids, tokeniser.tokenizer.eos_token_id]
        yield from tokens[: request.options.max_tokens]

    monkeypatch.setattr(engine.backend, "generate", scripted)


def record(monkeypatch, rag):
    """Returns a list that gains the stream of every chat that `rag` starts."""
    streams, start = [], rag.stream_chat

    def recorded(*arguments, **options):
        streams.append(start(*arguments, **options))
        return streams[-1]

    monkeypatch.setattr(rag, "stream_chat", recorded)
    return streams


def prompt_of(answer):
    return "".join(segment.text for segment in answer.prompt)


def cached_share(rag, streams, chunks):
    """The share of the retrieved chunks' tokens that came from stored KV, in all the prompts together."""
    assert chunks
    usages = [stream.answer.usage for stream in streams]
    total = sum(len(rag.engine.prompts.chunk_tokens(chunk).ids) for chunk in chunks)
    return sum(usage.reused_tokens + usage.recomputed_tokens for usage in usages) / total


def hashed_words(texts):
    """An embedder that loads nothing: which words occur."""
    vectors = [[0.0] * 512 for _ in texts]
    for vector, text in zip(vectors, texts, strict=True):
        for word in re.findall(r"\w+", text.lower()):
            vector[crc32(word.encode()) % 512] = 1.0
    return vectors


def call(tool, /, **arguments):
    """A tool call as `TOOL_TEMPLATE` writes it."""
    return f"<tool_call>{json.dumps([{'name': tool, 'arguments': arguments}])}</tool_call>"
