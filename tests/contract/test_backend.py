"""What every backend does alike. The `backend_settings` fixture says which one is under test."""

import asyncio
import json
import subprocess
import sys
import time
import uuid
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from ragcache import InputError, RagCache
from ragcache.prompt.rag import rag_messages
from ragcache.store.keys import span_id
from tests.support import passage, run, word_vectors

PASSAGES = [passage(seed, 150) for seed in range(4)]
MESSAGES = rag_messages("Which one?", PASSAGES)
POLICIES = ["auto", "qcfuse", "prophetkv", "cacheblend", "epic", "block"]


@pytest.fixture
def engine(make_engine, backend_settings):
    engine = make_engine(tenant=str(uuid.uuid4()), **backend_settings)
    assert engine.compute(PASSAGES) > 600
    return engine


def ask(engine, messages=MESSAGES, **options):
    return run(engine, messages, PASSAGES, **{"prefix_cache": False, "max_tokens": 8} | options).answer


def test_exact_and_a_whole_repair_give_transformers_text(engine, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(tiny_model).generate(**prompt, max_new_tokens=8, do_sample=False)[0]
    for policy in ["exact", *POLICIES]:
        answer = ask(engine, policy=policy, ratio=1.0)
        assert (answer.text, answer.finish_reason) == (tokenizer.decode(tokens[-8:]), "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(tokens) - 8, 8)


@pytest.mark.parametrize(("policy", "share"), list(zip(POLICIES, [0.5, 0.5, 0.2, 0.15, None, 0], strict=True)))
def test_usage_says_what_was_reused(engine, policy, share):
    answer = ask(engine, policy=policy)
    usage, stored = answer.usage, sum(cost.tokens for cost in engine.cost(PASSAGES))
    assert (usage.policy, usage.note) == (policy, None)
    assert usage.recomputed_tokens == (4 * 32 if share is None else round(share * stored))
    assert usage.reused_tokens == stored - usage.recomputed_tokens
    assert usage.prompt_tokens == stored + usage.fresh_tokens
    assert usage.ttft_ms > 0
    assert sum(part.tokens for part in answer.prompt if part.origin == "reused") == usage.reused_tokens
    assert MESSAGES[0]["content"] in "".join(part.text for part in answer.prompt)


def test_auto_prefills_a_short_context_exactly(engine):
    usage = ask(engine, rag_messages("Which one?", PASSAGES[:2])).usage
    assert (usage.policy, usage.fresh_tokens) == ("exact", usage.prompt_tokens)


def test_kv_is_computed_once_and_erased_on_request(engine):
    assert engine.compute(PASSAGES) == 0
    held = engine.held()
    assert held.keys() == set(map(span_id, PASSAGES))
    for text, cost in zip(PASSAGES, engine.cost(PASSAGES), strict=True):
        assert held[span_id(text)] <= cost.bytes < 1.1 * held[span_id(text)]
    whole = ask(engine, policy="block").usage
    engine.drop([span_id(PASSAGES[1])])
    assert span_id(PASSAGES[1]) not in engine.held()
    after = ask(engine, policy="block").usage
    assert after.fresh_tokens - whole.fresh_tokens == engine.cost(PASSAGES)[1].tokens
    assert after.note == "1 of 4 chunks had no stored KV and were prefilled"


def test_only_exact_kv_enters_the_prefix_cache_and_erasure_empties_it(engine):
    exact = ask(engine, policy="exact")
    assert ask(engine, policy="block", prefix_cache=True).text != exact.text
    first, second = (ask(engine, policy="exact", prefix_cache=True) for _ in range(2))
    assert first.text == second.text == exact.text
    assert first.usage.reused_tokens < 50 < second.usage.prompt_tokens - 20 < second.usage.reused_tokens
    assert ask(engine, policy="block", prefix_cache=True).text == exact.text
    engine.drop([span_id(PASSAGES[0])])
    assert ask(engine, policy="exact", prefix_cache=True).usage.reused_tokens == 0


def test_a_recurring_opening_becomes_an_exact_prefix(engine):
    def fresh(order):
        return ask(engine, rag_messages("Which one?", order), policy="block", prefix_cache=True).usage.fresh_tokens

    cold, deadline = fresh(PASSAGES), time.monotonic() + 30
    while fresh(PASSAGES[::-1]) > cold - 32:
        assert time.monotonic() < deadline


def test_tenants_share_nothing(engine, make_engine, backend_settings):
    ask(engine, policy="exact", prefix_cache=True)
    other = make_engine(engine.folder, tenant=str(uuid.uuid4()), **backend_settings)
    assert other.held() == {}
    assert ask(other, policy="block", prefix_cache=True).usage.reused_tokens == 0
    other.drop(list(engine.held()))
    assert len(engine.held()) == 4


def test_sampling_follows_its_options(engine):
    def sample(**options):
        return ask(engine, policy="block", temperature=1.0, **options).text

    greedy = ask(engine, policy="block").text
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert len({sample(), sample(), greedy}) == 3
    assert sample(top_k=1) == sample(top_p=1e-6) == greedy


def test_streams_and_stop_strings(engine):
    stream = run(engine, MESSAGES, PASSAGES, policy="block", max_tokens=12)
    pieces = list(stream)
    assert len(pieces) > 6
    assert "".join(pieces) == stream.answer.text
    stop = pieces[3][-2:] + pieces[4][:2]
    stopped = run(engine, MESSAGES, PASSAGES, policy="block", max_tokens=12, stop=["never said", stop])
    assert "".join(stopped) == stopped.answer.text == stream.answer.text.partition(stop)[0]
    assert stopped.answer.finish_reason == "stop"
    assert stopped.answer.usage.completion_tokens < 8


def test_leaving_a_stream_stops_the_generation(engine):
    stream = run(engine, MESSAGES, PASSAGES, max_tokens=3000)
    for _ in stream:
        break
    assert stream.answer.finish_reason == "cancelled"
    assert stream.answer.usage.completion_tokens < 1500


def test_cancelling_before_the_first_token(engine):
    expected, long = ask(engine).text, rag_messages("Which one?", PASSAGES * 5)
    streams = [run(engine, long, PASSAGES, policy="exact", max_tokens=3000, prefix_cache=False) for _ in range(3)]
    for stream in streams:
        stream.cancel()
    with pytest.raises(CancelledError):
        streams[-1].answer  # noqa: B018
    assert ask(engine).text == expected


async def test_cancelling_a_task_stops_the_generation(engine):
    stream, began = run(engine, MESSAGES, PASSAGES, max_tokens=3000), asyncio.Event()

    async def read():
        async for _ in stream:
            began.set()

    task = asyncio.create_task(read())
    await began.wait()
    task.cancel()
    await asyncio.wait([task])
    assert (await asyncio.to_thread(lambda: stream.answer)).finish_reason == "cancelled"


def test_concurrent_mixed_requests_equal_their_lone_runs(engine):
    def answer(number):
        order = [PASSAGES[(number + step) % 4] for step in range(2 + number % 3)]
        messages = rag_messages(f"Which is {number}?", [*order, passage(100 + number)][:: 1 if number % 2 else -1])
        found = ask(engine, messages, policy=["exact", *POLICIES][number % 7], max_tokens=12)
        return found.text, found.prompt

    alone = list(map(answer, range(16)))
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(answer, range(16))) == alone


def test_the_window_bounds_prompt_and_answer(engine):
    window = engine.context_window
    with pytest.raises(InputError, match=f"window is {window:,} tokens.*fewer chunks"):
        run(engine, " a" * window)
    answer = run(engine, " a" * (window - 3), max_tokens=100).answer
    assert (answer.finish_reason, answer.usage.completion_tokens) == ("length", 3)


def test_a_knowledge_base_from_upsert_to_remove(tmp_path, tiny_model, backend_settings):
    settings = {"model": tiny_model, "embedder": word_vectors} | backend_settings
    with RagCache(tmp_path / "kb", **settings) as rag:
        for number, text in enumerate(PASSAGES):
            rag.upsert(f"doc-{number}", text)
        before = rag.ask("Which harbour?", k=20, policy="block", max_tokens=4)
        assert before.usage.reused_tokens > 600
    with RagCache(tmp_path / "kb", **settings) as rag:
        chat = rag.chat(
            rag_messages("Which harbour?", [hit.text for hit in before.sources]), policy="block", max_tokens=4
        )
        assert (chat.text, chat.usage.note) == (before.text, None)
        rag.remove("doc-0", "doc-1", "doc-2")
        assert rag.engine.held().keys() == {span_id(hit.text) for hit in before.sources if hit.document_id == "doc-3"}


def test_the_command_line(tmp_path, tiny_model, backend_settings, monkeypatch):
    def ragcache(*arguments):
        command = [Path(sys.executable).with_name("ragcache"), *arguments, "--kb", tmp_path / "kb", "--json"]
        done = subprocess.run([*command, "--backend", backend_settings.get("backend", "embedded")], capture_output=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    monkeypatch.setenv("RAGCACHE_BACKEND_API_KEY", backend_settings.get("backend_api_key", ""))
    (tmp_path / "notes.md").write_text("\n\n".join(PASSAGES))
    stored = ragcache("ingest", tmp_path / "notes.md", "--model", tiny_model)["computed_tokens"]
    answer = ragcache("ask", "Which harbour?", "-k", "20", "--policy", "block", "--max-tokens", "3")
    assert answer["usage"]["reused_tokens"] == stored > 600
    assert {hit["document_id"] for hit in answer["sources"]} == {"notes.md"}
