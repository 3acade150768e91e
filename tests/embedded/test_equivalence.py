"""Fusion at ratio 1.0, and the exact policy, against transformers' own forward pass."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ragcache import UnfusableModelError
from ragcache.fusion.plan import Recipe
from ragcache.fusion.selectors import SELECTORS
from ragcache.fusion.support import ARCHITECTURES
from ragcache.prompt.rag import rag_messages
from tests.support import (
    SMALL_MODEL,
    behind_lead_in,
    logits_and_answer,
    passage,
    reference_logits,
    run,
    save_tiny_model,
)

A, B, C, D = (passage(seed, 60) for seed in range(4))
UNCOMPUTED = passage(9)
OVERLAPPING = f"{A[150:]} {B[:150]}"
STORED = [A, B, C, D, OVERLAPPING]
LAYOUTS = {
    "in order": [A, B, C, D],
    "reordered": [D, A, C, B],
    "repeated": [B, A, B, B],
    "overlapping": [A, OVERLAPPING, B, f"{A} {B}"],
    "missing": [UNCOMPUTED, C, UNCOMPUTED, A],
    "only missing": [UNCOMPUTED],
    "long opening": [passage(10, 120), A, B],
    "none": [],
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
MODELS = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "partial rotary": ("phi3", {"partial_rotary_factor": 0.5}),
    "granite": ("granite", {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
}
MODELS |= {kind: (kind, {}) for kind in sorted(ARCHITECTURES - MODELS.keys())}


def reference(model):
    network, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(model),
    )
    return lambda messages: reference_logits(network, tokenizer, messages)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_every_policy_at_ratio_one_in_one_process(make_engine, tiny_model, prefix_cache):
    engine, expected = make_engine(), reference(tiny_model)
    engine.compute(STORED)
    for name, passages in LAYOUTS.items():
        messages = rag_messages(f"Which is {name}?", passages)
        for policy in ("qcfuse", "prophetkv", "cacheblend", "epic", "block", "auto", "exact"):
            # Lossy requests in between must leave nothing that a later one could take for exact.
            run(engine, messages, STORED, policy="block", prefix_cache=prefix_cache).answer  # noqa: B018
            logits, answer = logits_and_answer(
                engine, messages, [*STORED, UNCOMPUTED], policy=policy, ratio=1.0, prefix_cache=prefix_cache
            )
            assert_same(logits, expected(messages))
            assert bool(answer.usage.recomputed_tokens) == (policy != "exact" and name not in ("none", "only missing"))


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("layout", ["reordered", "missing", "long opening"])
def test_a_partial_repair_matches_a_dense_implementation(make_engine, tiny_model, selector, layout):
    """The reference overwrites the reused tokens' keys and values inside an ordinary full prefill."""
    engine, messages = make_engine(), rag_messages("Which one?", LAYOUTS[layout])
    engine.compute(STORED)
    logits, answer = logits_and_answer(engine, messages, STORED, recipe=Recipe(selector, 0.3))
    usage = answer.usage
    assert usage.recomputed_tokens == round(0.3 * (usage.reused_tokens + usage.recomputed_tokens))

    network, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    projections = [module for name, module in network.named_modules() if name.endswith(("k_proj", "v_proj"))]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    origins = [segment.origin for segment in answer.prompt for _ in range(segment.tokens)]
    stored = {module: {} for module in projections}
    for text in set(LAYOUTS[layout]) & set(STORED):
        tokens = tokenizer(text)["input_ids"]
        at = next(at for at in range(len(prompt)) if prompt[at : at + len(tokens)] == tokens)

        def record(module, _, output, at=at, count=len(tokens)):  # noqa: B008
            stored[module] |= {at + i: row for i, row in enumerate(output[0, -count:]) if origins[at + i] == "reused"}

        hooks = [module.register_forward_hook(record) for module in projections]
        network(torch.tensor([[*engine.prompts.framing.lead_in, *tokens]]))
        for hook in hooks:
            hook.remove()

    def overwrite(module, _, output):
        output[0, list(stored[module])] = torch.stack(list(stored[module].values()))

    full = reference_logits(network, tokenizer, messages)
    for module in projections:
        module.register_forward_hook(overwrite)
    assert_same(logits, reference_logits(network, tokenizer, messages))
    assert (logits - full).abs().max() > 0.01


@pytest.mark.parametrize("name", MODELS)
def test_architectures(make_engine, tmp_path, name):
    kind, overrides = MODELS[name]
    model = save_tiny_model(tmp_path / "model", kind, **overrides)
    engine, expected = make_engine(model=model), reference(model)
    engine.compute(STORED)
    messages = rag_messages("Which one?", [C, A, B])
    for options in ({"policy": "exact"}, {"policy": "qcfuse", "ratio": 1.0}):
        assert_same(logits_and_answer(engine, messages, STORED, prefix_cache=False, **options)[0], expected(messages))

    # Directly behind the lead-in, stored KV is the true KV, if rotation is undone and redone rightly.
    messages = behind_lead_in(engine, A)
    logits, answer = logits_and_answer(engine, messages, STORED, policy="block", prefix_cache=False)
    assert answer.usage.reused_tokens > 50
    assert_same(logits, expected(messages))


@pytest.mark.parametrize("name", MODELS)
def test_stored_keys_are_right_at_another_position(make_engine, tmp_path, name):
    """With one layer, KV does not depend on context, so plain reuse is exact wherever the chunks stand."""
    kind, overrides = MODELS[name]
    model = save_tiny_model(tmp_path / "model", kind, num_hidden_layers=1, **overrides)
    engine, messages = make_engine(model=model), rag_messages("Which one?", [C, A, B])
    engine.compute(STORED)
    logits, answer = logits_and_answer(engine, messages, STORED, policy="block")
    assert answer.usage.reused_tokens > 150
    assert_same(logits, reference(model)(messages))


def test_a_real_model(make_engine):
    engine, messages = make_engine(model=SMALL_MODEL), rag_messages("Which one?", [C, A])
    engine.compute([A, C])
    expected = reference(SMALL_MODEL)(messages)
    for options in ({"policy": "qcfuse", "ratio": 1.0}, {"policy": "exact"}):
        assert_same(logits_and_answer(engine, messages, STORED, **options)[0], expected)


def test_a_sliding_window_is_kept_while_decoding_and_refused_in_the_prompt(make_engine, tmp_path):
    fitting, long = rag_messages("Which one?", [A, B]), rag_messages("Which one?", [A, B, C])
    length = len(
        make_engine().prompts.tokeniser.tokenizer.apply_chat_template(
            fitting, add_generation_prompt=True, return_dict=False
        )
    )
    model = save_tiny_model(tmp_path / "model", "mistral", sliding_window=length)
    engine, expected = make_engine(model=model), reference(model)
    engine.compute(STORED)
    assert_same(logits_and_answer(engine, fitting, STORED, policy="qcfuse", ratio=1.0)[0], expected(fitting))
    with pytest.raises(UnfusableModelError, match=f"sliding window of {length}"):
        run(engine, long, STORED, policy="qcfuse")
    assert_same(logits_and_answer(engine, long, STORED, policy="exact")[0], expected(long))


MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
UNFUSABLE = {
    "RoPE": ("gpt2", {}),
    "MLA": ("deepseek_v3", {**MLA, "num_key_value_heads": 4, "first_k_dense_replace": 4}),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}),
    "length": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "gpt_neox": ("gpt_neox", {}),
}


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_an_unfusable_model_is_refused_by_name_and_served_exactly(make_engine, tmp_path, reason):
    kind, overrides = UNFUSABLE[reason]
    model = save_tiny_model(tmp_path / "model", kind, **overrides)
    engine, messages = make_engine(model=model), rag_messages("Which one?", [A, B])
    assert engine.compute(STORED) == 0
    with pytest.raises(UnfusableModelError, match=f"{model}: .*{reason}"):
        run(engine, messages, STORED, policy="block")

    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = tokenizer.decode(network.generate(**prompt, max_new_tokens=4, do_sample=False)[0, -4:])
    assert run(engine, messages, STORED, policy="exact").answer.text == expected
    automatic = run(engine, messages, STORED).answer
    assert (automatic.text, automatic.usage.policy) == (expected, "exact")
    assert reason in automatic.usage.note


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_stay_near_float32(make_engine, dtype):
    messages, results = rag_messages("Which one?", [C, A, B]), []
    for engine in (make_engine(), make_engine(dtype=dtype)):
        engine.compute(STORED)
        results.append(logits_and_answer(engine, messages, STORED, policy="epic")[0])
        assert run(engine, messages, STORED, policy="qcfuse").answer.usage.recomputed_tokens
    assert torch.cosine_similarity(*results, dim=-1).min() > 0.98
