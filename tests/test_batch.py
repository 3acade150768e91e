import json

import pytest
from llama_index.core.llms import ChatMessage
from typer.testing import CliRunner

from langchain_ragcache import ChatRagCache
from llama_index_ragcache import RagCacheLLM
from ragcache import InputError, RagCache
from ragcache.backends.embedded.runner import Runner
from ragcache.prompt.rag import rag_messages
from ragcache_app.cli import app
from ragcache_app.server import Server
from tests.knowledge.fixtures import open_rag  # noqa: F401
from tests.support import WORDS, passage

PASSAGES = [passage(seed, 15) for seed in range(5)]
PROMPTS = [rag_messages("Which one?", [PASSAGES[at] for at in order]) for order in ([0, 1], [1, 0], [2, 3], [4, 2, 0])]
OPTIONS = {"policy": "block", "max_tokens": 3, "prefix_cache": False}


@pytest.fixture
def cold(open_rag):  # noqa: F811
    rag = open_rag(precompute="lazy")
    for number, text in enumerate(PASSAGES):
        rag.upsert(str(number), text)
    return rag


def in_library(rag):
    return [answer.usage.note for answer in rag.chat_many(PROMPTS, **OPTIONS)]


def through_a_server(rag):
    with Server(rag), RagCache(rag.folder) as remote:
        return in_library(remote)


def in_langchain(rag):
    replies = ChatRagCache(rag=rag, **OPTIONS).batch(PROMPTS)
    return [reply.response_metadata["ragcache"]["note"] for reply in replies]


def in_llama_index(rag):
    replies = RagCacheLLM(rag=rag, **OPTIONS).chat_many([[ChatMessage(prompt[0]["content"])] for prompt in PROMPTS])
    return [reply.additional_kwargs["ragcache"]["note"] for reply in replies]


@pytest.mark.parametrize("batch", [in_library, through_a_server, in_langchain, in_llama_index])
def test_chunks_that_prompts_share_are_computed_once_and_ahead_of_them(cold, batch, monkeypatch):
    encoded, encode = [], Runner.encode
    monkeypatch.setattr(Runner, "encode", lambda *given: encoded.extend(map(tuple, given[2])) or encode(*given))
    assert [note and note[:6] for note in batch(cold)] == [None, None, "1 of 2", "1 of 3"]
    assert len(encoded) == len(set(encoded))


def test_an_early_prompt_does_not_wait_for_a_later_ones_chunks(cold, monkeypatch):
    compute, answered = cold.engine.compute, []

    def compute_after_an_answer(texts, progress):
        if PASSAGES[2] in texts:
            answered.append(cold.chat(PROMPTS[0], **OPTIONS))
        return compute(texts, progress)

    monkeypatch.setattr(cold.engine, "compute", compute_after_an_answer)
    assert len(in_library(cold)) == 4
    assert answered[0].usage.note is None


def test_answers_come_in_order_and_a_refusal_loses_none_before_it(cold):
    questions = [f"Which {WORDS[number % 20]} is {number}?" for number in range(70)]
    options = {"k": 2, "policy": "exact", "max_tokens": 1}
    answers = list(cold.ask_many(questions, **options))
    assert all(
        question in "".join(part.text for part in answer.prompt)
        for question, answer in zip(questions, answers, strict=True)
    )
    for bad, reason in ([{"role": "user", "content": "word " * 9000}], "window"), ([], "no messages"):
        replies = cold.chat_many([*PROMPTS[:2], bad], **OPTIONS)
        assert next(replies).text and next(replies).text
        with pytest.raises(InputError, match=reason):
            next(replies)


def test_the_command_line_reads_a_file_and_pins(cold, tmp_path):
    def ragcache(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--kb", str(cold.folder), "--json"])
        return [json.loads(line) for line in result.stdout.splitlines()]

    (tmp_path / "questions.txt").write_text("Which harbour?\n\nWhich café?\n", encoding="utf-16", newline="\r\n")
    with Server(cold):
        assert ragcache("pin", "0", "1") == [{"pinned": 2}]
        assert cold.status().kv.entries == 2
        answers = ragcache("ask", "--file", tmp_path / "questions.txt", "--max-tokens", 1)
    assert [(answer["question"], len(answer["sources"])) for answer in answers] == [
        ("Which harbour?", 5),
        ("Which café?", 5),
    ]
