"""Repair in int8, against the same repair in float32."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from ragcache.backends.embedded.hardware import OneDnnLinear, gains_from_int8
from ragcache.backends.embedded.int8 import Int8Layers
from ragcache.calibration.trial import token_divergences
from ragcache.fusion.plan import Recipe
from ragcache.prompt.rag import rag_messages
from tests.embedded.test_equivalence import MODELS, assert_same, reference
from tests.support import SMALL_MODEL, logits_and_answer, passage, save_tiny_model

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not gains_from_int8(torch.device("cpu"), torch.float32), reason="needs an x86 CPU"
)

STORED = [passage(seed, 60) for seed in range(3)]
MESSAGES = rag_messages("Which one?", STORED)
FLOAT = Recipe("epic", 0.5)
INT8 = replace(FLOAT, int8=True)


def logits(engine, recipe, **options):
    return logits_and_answer(engine, MESSAGES, STORED, recipe=recipe, **options)[0]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("width", [192, 72])
@torch.inference_mode()
def test_outlying_channels_do_not_spoil_a_product(packed, width):
    torch.manual_seed(0)
    linear, rows = nn.Linear(width, 48), torch.randn(1, 200, width)
    linear.weight[:, 5] /= 100
    rows[..., 5] *= 100
    rows[..., 9] += 300
    expected, layers = linear(rows), nn.Sequential(OneDnnLinear(linear, packed=packed))
    int8 = Int8Layers(layers, lambda: layers(rows[:, :96]))
    with int8.used_for(150):
        actual = layers(rows)
    assert 0.001 < (actual - expected)[0, :150].std() / expected[0].std(0).mean() < 0.06
    assert_same(actual[0, 150:], expected[0, 150:])
    assert_same(layers(rows), expected)


@torch.inference_mode()
def test_a_row_that_turns_into_a_sink_is_exact_for_the_rest_of_its_pass():
    torch.manual_seed(0)
    linear, usual = nn.Linear(64, 48), torch.randn(1, 200, 64)
    turning = usual.clone()
    turning[0, 7] *= 100
    layers = nn.Sequential(OneDnnLinear(linear, packed=False))
    int8 = Int8Layers(layers, lambda: layers(usual[:, :96]))

    def exact_rows(rows):
        return torch.isclose(layers(rows), linear(rows), atol=1e-4).all(-1)[0].nonzero()[:, 0].tolist()

    with int8.used_for(199):
        assert [exact_rows(rows) for rows in (usual, turning, usual)] == [[199], [7, 199], [7, 199]]
    with int8.used_for(200):
        assert exact_rows(usual) == []


@pytest.mark.parametrize("name", MODELS)
def test_architectures_stay_near_float32(make_engine, tmp_path, name):
    kind, overrides = MODELS[name]
    engine = make_engine(model=save_tiny_model(tmp_path / "model", kind, **overrides))
    engine.compute(STORED)
    precise, rough = logits(engine, FLOAT), logits(engine, INT8)
    assert 1e-5 < (rough - precise).norm() / precise.norm() < 0.2


def test_a_real_model_keeps_its_answer(make_engine):
    engine = make_engine(model=SMALL_MODEL)
    engine.compute(STORED)
    precise, rough = (logits(engine, recipe).log_softmax(-1) for recipe in (FLOAT, INT8))
    assert 0 < token_divergences(precise, rough).mean() < 0.005


def test_warming_up_leaves_no_weights_to_copy(make_engine, monkeypatch):
    engine = make_engine(model=SMALL_MODEL)
    engine.warm_up()
    monkeypatch.delattr(Int8Layers, "__init__")
    engine.compute(STORED)
    assert not torch.equal(logits(engine, INT8), logits(engine, FLOAT))


def test_the_prefix_cache_and_a_whole_repair_stay_exact(make_engine, tiny_model):
    engine, recipe = make_engine(), Recipe("sentences", 0.3, int8=True)
    engine.compute(STORED)
    first = logits(engine, recipe)
    assert torch.equal(logits(engine, recipe), first)
    assert torch.equal(logits(engine, recipe, prefix_cache=False), first)
    expected = reference(tiny_model)(MESSAGES)
    assert_same(logits(engine, replace(recipe, ratio=1.0)), expected)
    assert_same(logits(engine, None, policy="exact"), expected)


def test_sixteen_bit_models_ignore_it(make_engine):
    engine = make_engine(dtype="bfloat16")
    engine.compute(STORED)
    assert torch.equal(logits(engine, INT8, prefix_cache=False), logits(engine, FLOAT, prefix_cache=False))
