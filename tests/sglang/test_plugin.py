"""The plugin on a real server, against plain SGLang and against the embedded backend."""

import json
import uuid
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from ragcache.fusion import fuse
from ragcache.fusion.drift import TERMS, pack
from ragcache.fusion.plan import Recipe
from ragcache.options import Options
from ragcache.prompt.rag import rag_messages
from ragcache.prompt.recognise import Recogniser
from ragcache.sglang_plugin.wire import Spec
from ragcache.store.keys import digest, span_id
from tests.sglang.conftest import FAILING_WORD
from tests.sglang.server import API_KEY, PLUGIN, Server
from tests.store.support import last_bit_flipped
from tests.support import passage, run, save_tiny_model

PASSAGES = [passage(seed, 100) for seed in range(4)]
MESSAGES = rag_messages("Which one?", [*PASSAGES[::-1], passage(9), PASSAGES[0]])


class Client:
    """An engine on a server, and the raw requests that it would send."""

    def __init__(self, server, make_engine):
        self.server, self.tenant = server, str(uuid.uuid4())
        self.engine = make_engine(tenant=self.tenant, **server.settings)
        self.engine.compute(PASSAGES)

    def request(self, recipe, **fields):
        prompt = self.engine.prompts.build(MESSAGES, Options(), Recogniser(PASSAGES))
        plan, _ = self.engine.plan(prompt, Options(), recipe)
        return prompt.tokens.ids, Spec("generate", digest(self.tenant), plan=plan, prefix_cache=False, **fields)

    def ask(self, messages=MESSAGES, engine=None, **options):
        return run(engine or self.engine, messages, PASSAGES, max_tokens=8, prefix_cache=False, **options).answer

    def file(self, text):
        [path] = self.server.kv.glob(f"{digest(self.tenant)}-{span_id(text)}-*")
        return path


@pytest.fixture
def client(server, make_engine):
    return Client(server, make_engine)


def reply(output):
    return output["meta_info"]["ragcache"][0]


def assert_equals_plain_sglang(client):
    tokens, spec = client.request(Recipe("qcfuse", 1.0))
    fused = client.server.generate(tokens, spec.dumps(), return_logprob=True)
    plain = client.server.generate(tokens, return_logprob=True, cache_salt=str(uuid.uuid4()))
    assert len(reply(fused)["reuse"]["recomputed"]) > 500
    assert fused["output_ids"] == plain["output_ids"]
    ours, theirs = ([row[0] for row in output["meta_info"]["output_token_logprobs"]] for output in (fused, plain))
    assert ours == pytest.approx(theirs, abs=1e-3)


def assert_agrees_with_embedded(client, make_engine, monkeypatch):
    embedded = make_engine(model=client.server.model)
    embedded.compute(PASSAGES)
    for text in PASSAGES:
        [path] = (embedded.folder / "kv").glob(f"*-{span_id(text)}-*")
        torch.testing.assert_close(load_file(client.file(text)), load_file(path), atol=1e-3, rtol=0)
    selections, select = [], fuse.select
    monkeypatch.setattr(fuse, "select", lambda *given: selections.append(select(*given)) or selections[-1])
    drift = pack(torch.randn(4, 2, 2, TERMS, 16, generator=torch.Generator().manual_seed(0)) / 4)
    for recipe in (
        Recipe("sentences", 0.2, drift=drift),
        Recipe("qcfuse", 0.2, (1, 2)),
        Recipe("prophetkv"),
        Recipe("cacheblend"),
        Recipe("epic"),
    ):
        here, there = client.ask(engine=embedded, recipe=recipe), client.ask(recipe=recipe)
        assert (there.text, there.prompt) == (here.text, here.prompt)
        tokens, spec = client.request(recipe, scores=True)
        theirs = reply(client.server.generate(tokens, spec.dumps()))["scores"]
        assert theirs == pytest.approx(selections[-1][1].tolist(), rel=1e-3, abs=1e-7)


def test_a_whole_repair_equals_plain_sglang(client):
    assert_equals_plain_sglang(client)


def test_the_backends_agree_on_kv_scores_and_answers(client, make_engine, monkeypatch):
    assert_agrees_with_embedded(client, make_engine, monkeypatch)


def test_a_retracted_request_is_fused_again(client, make_engine):
    embedded, options = make_engine(), {"policy": "epic", "max_tokens": 24, "prefix_cache": False}
    embedded.compute(PASSAGES)
    before = client.server.log.read_text().count("etract")
    streams = [run(client.engine, MESSAGES, PASSAGES, **options) for _ in range(6)]
    assert {stream.answer.text for stream in streams} == {run(embedded, MESSAGES, PASSAGES, **options).answer.text}
    assert client.server.log.read_text().count("etract") > before


def test_ingest_leaves_nothing_in_the_radix_cache(client):
    prompts = client.engine.prompts
    tokens = [*prompts.framing.lead_in, *prompts.chunk_tokens(PASSAGES[0]).ids]
    for spec in (None, Spec("generate", digest(client.tenant)).dumps()):
        assert client.server.generate(tokens, spec)["meta_info"]["cached_tokens"] == 0


def mutations(raw):
    """The spec with each value in turn replaced by something wrong, or taken out."""
    for name in raw if isinstance(raw, dict) else range(min(1, len(raw))):
        for wrong in (None, -1, 10**12, "../x", [[]], float("nan")):
            yield {**raw, name: wrong} if isinstance(raw, dict) else [wrong, *raw[1:]]
        if isinstance(raw[name], dict | list):
            for inner in mutations(raw[name]):
                yield {**raw, name: inner} if isinstance(raw, dict) else [inner, *raw[1:]]


def test_malformed_specs_are_served_exactly_and_say_so(client):
    tokens, spec = client.request(Recipe("qcfuse", 0.3))
    spec = replace(spec, plan=replace(spec.plan, spans=[replace(spec.plan.spans[0], end=60)]))
    tokens = tokens[:64]
    encode = Spec("encode", spec.tenant, framing=client.engine.prompts.framing, chunks={"a" * 32: [5, 6, 7]})
    specs = [json.dumps(wrong) for sound in (spec, encode) for wrong in mutations(json.loads(sound.dumps()))]
    exact, refused = client.server.generate(tokens, new_tokens=1)["output_ids"], 0
    for wrong in [*specs, "", "{", "[]", "[" * 100_000, "7", "null"]:
        output = client.server.generate(tokens, wrong, new_tokens=1)
        if "error" in reply(output):
            refused += 1
            assert output["output_ids"] == exact
    assert refused > 150
    assert_equals_plain_sglang(client)


def test_a_span_that_names_other_tokens_is_a_miss(client):
    tokens, spec = client.request(Recipe("block"))
    first, second, *_ = spec.plan.spans
    lying = replace(spec, plan=replace(spec.plan, spans=[replace(first, key=second.key)]))
    output = client.server.generate(tokens, lying.dumps())
    assert reply(output)["reuse"]["placed"] == []
    assert output["output_ids"] == client.server.generate(tokens)["output_ids"]


def test_a_client_cannot_overwrite_a_key(client):
    before = client.ask(policy="block").text
    client.engine.backend.encode(client.engine.prompts.framing, {span_id(PASSAGES[0]): [5] * 100})
    assert client.ask(policy="block").text == before


def test_log_probabilities_of_the_context_are_exact(client):
    tokens, spec = client.request(Recipe("block"))
    output = client.server.generate(tokens, spec.dumps(), return_logprob=True, logprob_start_len=0)
    assert "log-probabilities" in reply(output)["error"]
    assert len(output["meta_info"]["input_token_logprobs"]) == len(tokens)


@pytest.mark.parametrize("passages", [PASSAGES, [PASSAGES[0][:40] + "x", PASSAGES[0]], PASSAGES[:1]])
def test_a_fusion_that_fails_half_way_falls_back_to_exact(client, passages):
    messages = rag_messages(f"Which{FAILING_WORD}?", passages)
    failed = client.ask(messages, policy="qcfuse")
    assert (failed.usage.policy, failed.usage.reused_tokens) == ("exact", 0)
    assert "out of device memory" in failed.usage.note
    assert failed.text == client.ask(messages, policy="exact").text


def test_a_disk_that_refuses_writes_costs_only_time(client):
    text = passage(77, 100)
    key = client.engine.key(text)
    blocker = client.server.kv / f"{str(key).replace('/', '-')}.safetensors"
    blocker.mkdir()
    client.engine.compute([text])
    blocker.rmdir()
    assert "KV was not saved to disk" in client.server.log.read_text()
    assert run(client.engine, rag_messages("Which?", [text]), [text], policy="block").answer.usage.reused_tokens > 100


def test_kv_outlasts_a_restart_and_a_change_of_tensor_parallel_size(tmp_path, make_engine, monkeypatch):
    model = save_tiny_model(tmp_path / "model", "qwen3", head_dim=16)
    with Server(model, tmp_path / "server", *PLUGIN) as server:
        client = Client(server, make_engine)
        before = client.ask(policy="qcfuse")
        assert_equals_plain_sglang(client)

    env = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    with Server(model, tmp_path / "server", *PLUGIN, "--tp-size", 2, "--admin-api-key", API_KEY, env=env) as server:
        damaged = Client(server, make_engine)
        assert_agrees_with_embedded(damaged, make_engine, monkeypatch)
        assert_equals_plain_sglang(damaged)

        engine = make_engine(tenant=client.tenant, **server.settings)
        assert engine.compute(PASSAGES) == 0
        path = client.file(PASSAGES[3])
        path.write_bytes(last_bit_flipped(path.read_bytes()))
        answer = client.ask(engine=engine, policy="qcfuse", ratio=1.0)
        assert answer.usage.note == "1 of 5 chunks had no stored KV and were prefilled"
        assert answer.text == client.ask(engine=engine, policy="exact").text
        assert engine.compute(PASSAGES) == engine.cost(PASSAGES)[3].tokens
        after = client.ask(engine=engine, policy="qcfuse")
        assert (after.text, after.prompt) == (before.text, before.prompt)

        server.post("/update_weights_from_disk", {"model_path": model})
        assert "weights have been replaced" in client.ask(engine=engine, policy="qcfuse").usage.note
