"""Answers from KV on disk: after a restart, layer by layer, and when it is damaged."""

from unittest.mock import ANY, Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from ragcache import InputError
from ragcache.fusion.placement import Placement
from ragcache.fusion.plan import Recipe
from ragcache.options import Options
from ragcache.policies import recipe_for
from ragcache.prompt.rag import rag_messages
from ragcache.store.keys import span_id
from tests.support import logits_and_answer, passage, run, save_tiny_model

PASSAGES = [passage(seed, 60) for seed in range(3)]
MESSAGES = rag_messages("Which one?", PASSAGES[::-1])


def ask(engine, **options):
    return logits_and_answer(engine, MESSAGES, PASSAGES, prefix_cache=False, **options)


@pytest.fixture
def engines(make_engine):
    """One that has the KV in memory, and a later one on the same folder that can keep it only on disk."""
    first = make_engine()
    first.compute(PASSAGES)
    return first, make_engine(first.folder, memory_budget=0)


def test_kv_from_disk_gives_the_same_logits(engines):
    assert engines[1].compute(PASSAGES) == 0
    in_memory, from_disk = (ask(engine, policy="prophetkv")[0] for engine in engines)
    assert torch.equal(in_memory, from_disk)
    assert engines[1].backend.figures()["lookups"] == {"memory": 0, "disk": 3, "miss": 0}


def test_a_batch_stores_what_each_chunk_would_alone(make_engine, engines):
    alone = make_engine()
    for text in PASSAGES:
        alone.compute([text])
    torch.testing.assert_close(*(ask(engine, policy="block")[0] for engine in (alone, engines[0])), atol=1e-3, rtol=0)


def test_the_probe_reads_anchors_in_place_of_layers_that_are_on_disk(engines, monkeypatch):
    calls, anchors = [], Placement.anchors

    def checked_anchors(placement, layer):
        keys, values = anchors(placement, layer)
        all_keys, all_values = placement.layer(layer)
        apart = torch.cdist(torch.cat([keys, values], -1), torch.cat([all_keys, all_values], -1), p=1)
        assert apart.amin(-1).max() < 1e-3
        assert 0.1 < keys.shape[1] / all_keys.shape[1] < 0.15
        calls.append(layer)
        return torch.stack([keys, values])

    monkeypatch.setattr(Placement, "anchors", checked_anchors)
    for engine, expected in zip(engines, ([], [0, 2]), strict=True):
        assert ask(engine, recipe=Recipe("qcfuse", 0.3, (1, 3), anchors=True))[1].usage.recomputed_tokens
        assert calls == expected


@pytest.mark.parametrize(("policy", "first"), [("qcfuse", (3, 1)), ("auto", ()), ("prophetkv", ())])
def test_critical_layers_load_first_only_for_the_probe_that_skips_the_others(engines, monkeypatch, policy, first):
    engine, store = engines[1], engines[1].backend.store
    monkeypatch.setattr(store, "_load", Mock(wraps=store._load))
    recipe = recipe_for(Options(policy=policy), Recipe("sentences", 0.3, (3, 1)))
    assert ask(engine, recipe=recipe)[1].usage.recomputed_tokens
    store._load.assert_called_once_with(ANY, first)


def test_anchors_are_the_first_tokens_and_those_that_the_instruction_attends_to(engines, tiny_model):
    engine, key = engines[0], engines[0].key(PASSAGES[0])
    entry = engine.backend.store.load([key])[key]
    lead_in, instruction = engine.prompts.framing.lead_in, engine.prompts.framing.instruction
    network = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager")
    output = network(torch.tensor([[*lead_in, *entry.tokens, *instruction]]), output_attentions=True)
    for offsets, weights in zip(entry.anchor_offsets, output.attentions, strict=True):
        scores = weights[0, :, -len(instruction) :, len(lead_in) + 4 : -len(instruction)].amax((0, 1))
        assert offsets.tolist() == [0, 1, 2, 3, *sorted((scores.topk(len(offsets) - 4).indices + 4).tolist())]


@pytest.mark.parametrize("damage", [lambda data: data[:-1000] + bytes(8) + data[-992:], lambda data: data[:100]])
def test_damaged_kv_is_prefilled_and_can_be_rebuilt(engines, damage):
    engine = engines[1]
    path = engine.backend.store.disk.path(engine.key(PASSAGES[1]))
    path.write_bytes(damage(path.read_bytes()))
    logits, answer = ask(engine, policy="qcfuse", ratio=1.0)
    assert answer.usage.note == "1 of 3 chunks had no stored KV and were prefilled"
    torch.testing.assert_close(logits, ask(engine, policy="exact")[0], atol=1e-3, rtol=0)
    assert engine.compute(PASSAGES) == engine.cost(PASSAGES)[1].tokens


def test_an_erasure_wipes_the_last_requests_kv_and_keeps_its_buffer(engines):
    engine, buffers = engines[0], []
    assert run(engine, MESSAGES, PASSAGES, inspect=lambda decoding: buffers.append(decoding.workspace.kv)).answer.text
    assert buffers[0].any()
    engine.drop([span_id(PASSAGES[0])])
    assert not engine.backend.executor.submit(buffers[0].any).result()
    assert run(engine, MESSAGES, PASSAGES, inspect=lambda decoding: buffers.append(decoding.workspace.kv)).answer.text
    assert buffers[1] is buffers[0]


def test_weights_that_are_cut_short_get_a_clear_error(make_engine, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    weights = tmp_path / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="Cannot load the model"):
        make_engine(model=model).warm_up()
