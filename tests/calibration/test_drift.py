import itertools
import json
import math

import pytest
import torch

from ragcache.calibration import distil
from ragcache.calibration.cases import Cases
from ragcache.calibration.distil import Distiller
from ragcache.calibration.observe import fit, observe
from ragcache.calibration.questions import Question, read_questions
from ragcache.fusion.drift import FARTHEST, TERMS, pack, terms, unpack
from ragcache.fusion.plan import Recipe
from ragcache.prompt.rag import rag_messages
from ragcache.store.entry import Entry
from tests.support import logits_and_answer, passage, run, save_tiny_model

RATES = torch.randn(4, 2, 2, TERMS, 16, generator=torch.Generator().manual_seed(0)).half().float() / 4


def move_stored(engine, messages, passages, rates):
    """Adds a drift to the stored entries themselves."""
    store, answer = engine.backend.store, run(engine, messages, passages, policy="block", prefix_cache=False).answer
    ends = list(itertools.accumulate(segment.tokens for segment in answer.prompt))
    for key, start in zip(map(engine.key, passages), ends[::2], strict=False):
        entry = store.load([key])[key]
        offsets = torch.arange(len(entry.tokens))
        store.put(key, Entry(entry.tokens, entry.kv + terms(start + offsets, offsets) @ rates, entry.anchor_offsets))


@pytest.fixture
def stored_case(question_file):
    def make(engine):
        case = Cases(engine, read_questions([question_file]), None, 400).case(0)
        engine.compute(case.passages)
        return case

    return make


def test_placement_adds_the_drift(make_engine):
    engine, passages = make_engine(), [passage(seed, 150) for seed in range(4)]
    engine.compute(passages)
    prompt = engine, rag_messages("Which one?", passages), passages
    actual = logits_and_answer(*prompt, recipe=Recipe("block", drift=pack(RATES)), prefix_cache=False)[0]
    move_stored(*prompt, RATES)
    expected = logits_and_answer(*prompt, policy="block", prefix_cache=False)[0]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_the_terms_are_those_that_profiles_were_fitted_for():
    [own] = terms(torch.tensor([1120]), torch.tensor([24])).tolist()
    assert own == pytest.approx([math.log(1120 / 56), math.log(1120 / 536), 1 / 4])


def test_rates_from_the_network_cannot_overflow():
    drift = pack(torch.tensor([torch.nan, torch.inf, -6e4]))
    assert unpack(drift, torch.device("cpu"), torch.float32).tolist() == [0, 64, -64]
    nearest, far, farthest = terms(torch.tensor([1, FARTHEST, 10**6]), torch.tensor([0, 0, 0])).tolist()
    assert (nearest, far) == ([-1.5, -1.5, 1], farthest)


def test_a_known_drift_is_recovered(make_engine, stored_case, tmp_path):
    """With one layer, stored KV is the true KV, until the test takes a drift away from it."""
    engine = make_engine(model=save_tiny_model(tmp_path / "model", num_hidden_layers=1))
    case = stored_case(engine)
    move_stored(engine, case.prompts[0], case.passages, -RATES[:1])
    torch.testing.assert_close(fit([observe(engine, case)]).rates, RATES[:1], atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_lowers_the_loss_and_is_restored_from_its_rows(make_engine, stored_case, monkeypatch, dtype):
    monkeypatch.setattr(distil, "STEP", 0.01)
    engine = make_engine(dtype=dtype)
    case = stored_case(engine)
    fitted, rows = fit([observe(engine, case)]), []
    trained, restored = Distiller(engine, fitted, 6), Distiller(engine, fitted, 6)
    for _ in range(6):
        rows.append(trained.measure(case))
        trained.add(rows[-1])
        restored.add(json.loads(json.dumps(rows[-1])))
    assert rows[0]["loss"] == pytest.approx(rows[0]["fitted_loss"], rel=0.01)
    assert rows[-1]["loss"] < 0.9 * min(rows[0]["loss"], rows[-1]["fitted_loss"])
    assert trained.recipe() == restored.recipe() != fitted.recipe
    trained.add(rows[-1] | {"loss": 1e6})
    assert trained.recipe() == fitted.recipe


def test_a_case_takes_the_questions_that_its_passages_answer_and_files_take_turns(make_engine):
    def question(name, file, topic):
        return Question(name, file, f"Which {name}?", [], [passage(topic, 20)], [passage(topic, 20)])

    sources = [question(f"a{number}", "a", number % 2) for number in range(8)]
    sources += [question(f"b{number}", "b", 10 + number) for number in range(4)]
    cases = Cases(make_engine(), sources, None, 400)
    asked = [[source.id for source in sources if source.text in str(cases.case(index).prompts)] for index in range(3)]
    assert asked == [["a0", "a2", "a4", "a6"], ["b0", "b1", "b2", "b3"], ["a1", "a3", "a5", "a7"]]
