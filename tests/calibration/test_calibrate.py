import itertools
import json
import random
from types import SimpleNamespace

import pytest
import torch

from ragcache import InputError
from ragcache.calibration import calibrate
from ragcache.calibration.cases import Cases
from ragcache.calibration.ladder import ENOUGH_QUESTIONS, Ladder
from ragcache.calibration.observe import fitted_recipe, observe
from ragcache.calibration.questions import read_questions
from ragcache.fusion.drift import pack, shift, unpack
from ragcache.fusion.plan import Recipe
from ragcache.profile import SHIPPED, Profile
from ragcache.prompt.rag import rag_messages
from ragcache.store.entry import Entry
from tests.support import SMALL_MODEL, logits_and_answer, passage, run, save_tiny_model

PASSAGES = [passage(seed, 150) for seed in range(4)]
MESSAGES = rag_messages("Which one?", PASSAGES)
RATES = torch.randn(4, 2, 2, 16, generator=torch.Generator().manual_seed(0)).half().float()


def test_a_profile_is_written_resumed_and_used_by_auto(ragcache, question_file, make_engine, tmp_path, monkeypatch):
    command = "calibrate", question_file, "--tokens", 200, "--target-kl", 100, "--json"
    monkeypatch.setattr(calibrate, "time", SimpleNamespace(monotonic=itertools.count(step=60).__next__))
    assert ragcache(*command, "--minutes", 4).exit_code == 1
    assert not (tmp_path / "kb/profile.json").exists()
    resumed = ragcache(*command)
    assert "Fitting" not in resumed.stderr
    report = json.loads(resumed.stdout)
    assert (report["recipe"]["ratio"], report["finished"]) == (0, True)
    assert report["curve"][0]["kl"] > report["curve"][-1]["kl"] > 0
    assert "harbour" not in (tmp_path / "kb/calibration.jsonl").read_text().lower()

    def recomputed(**overrides):
        engine = make_engine(tmp_path / "kb", **overrides)
        engine.compute(PASSAGES)
        usage = run(engine, MESSAGES, PASSAGES).answer.usage
        return round(usage.recomputed_tokens / (usage.recomputed_tokens + usage.reused_tokens), 2)

    assert recomputed() == recomputed(dtype="bfloat16") == 0
    assert recomputed(model=save_tiny_model(tmp_path / "other", seed=1)) == 0.5
    assert "will recompute every token" in ragcache(*command[:4], "--target-kl", 0).stdout
    assert recomputed() == 1
    (tmp_path / "kb/profile.json").write_text("{")
    with pytest.raises(InputError, match="Delete it"):
        recomputed()


def test_questions_are_written_from_the_knowledge_base(ragcache, tmp_path):
    (tmp_path / "docs").mkdir()
    for number in range(18):
        (tmp_path / f"docs/{number}.md").write_text(passage(number))
    ragcache("ingest", "docs")
    assert "`auto` will recompute" in ragcache("calibrate", "--tokens", 128).stdout
    assert Profile.model_validate_json((tmp_path / "kb/profile.json").read_bytes()).curve[0].questions == 12


def test_too_few_questions_are_refused(ragcache, question_file):
    question_file.write_text(question_file.read_text().splitlines()[0])
    with pytest.raises(InputError, match="needs 18 questions"):
        ragcache("calibrate", question_file)


def test_drift_is_added_in_proportion_to_the_shift(make_engine):
    """The reference changes the stored entries themselves, and places them with no correction."""
    engine = make_engine()
    engine.compute(PASSAGES)
    lead_in, store = len(engine.prompts.framing.lead_in), engine.backend.store
    options = {"prefix_cache": False}
    actual, answer = logits_and_answer(
        engine, MESSAGES, PASSAGES, recipe=Recipe("block", drift=pack(RATES, lead_in)), **options
    )
    ends = list(itertools.accumulate(segment.tokens for segment in answer.prompt))
    for key, start in zip(map(engine.key, PASSAGES), ends[::2], strict=False):
        entry = store.load([key])[key]
        offsets = torch.arange(len(entry.tokens))
        moved = ((start + offsets) / (lead_in + offsets)).log()[:, None]
        store.put(key, Entry(entry.tokens, entry.kv + RATES[:, :, :, None] * moved, entry.anchor_offsets))
    expected = logits_and_answer(engine, MESSAGES, PASSAGES, policy="block", **options)[0]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_rates_from_the_network_cannot_overflow():
    drift = pack(torch.tensor([torch.nan, torch.inf, -6e4]), 1)
    assert unpack(drift, torch.device("cpu"), torch.float32).tolist() == [0, 64, -64]
    assert shift(torch.tensor([1, 10**6]), torch.tensor([0, 0]), 100)[:, 0].tolist() == [-1.5, 3]


def test_a_known_drift_is_recovered(make_engine, question_file, tmp_path):
    """With one layer, stored KV is the true KV, until the test takes a drift away from it."""
    engine = make_engine(model=save_tiny_model(tmp_path / "model", num_hidden_layers=1))
    case = Cases(engine, read_questions([question_file]), None, 400)[0]
    engine.compute(case.passages)
    lead_in, store = len(engine.prompts.framing.lead_in), engine.backend.store
    answer = run(engine, case.prompts[0], case.passages, policy="block", prefix_cache=False).answer
    ends = list(itertools.accumulate(segment.tokens for segment in answer.prompt))
    for key, start in zip(map(engine.key, case.passages), ends[::2], strict=False):
        entry = store.load([key])[key]
        offsets = torch.arange(len(entry.tokens))
        kv = entry.kv - RATES[:1, :, :, None] * shift(start + offsets, offsets, lead_in)
        store.put(key, Entry(entry.tokens, kv, entry.anchor_offsets))
    fitted = fitted_recipe([observe(engine, case)], lead_in).drift
    torch.testing.assert_close(
        unpack(fitted, torch.device("cpu"), torch.float32), RATES[0].flatten(), atol=0.01, rtol=0
    )


@pytest.mark.parametrize(("gain", "ratio"), [(0.5, 0.15), (2.0, 0.3)])
def test_the_ladder_settles_on_the_cheapest_ratio_that_passes(gain, ratio):
    """`gain` is what the drift correction does to the KL."""
    rng, ladder, runs = random.Random(0), Ladder(Recipe("qcfuse", drift=pack(RATES, 1)), 0.03), 0
    while recipes := ladder.wanted():
        runs += len(recipes)
        truth = {
            label: (gain if recipe.drift else 1) * 0.008 / (recipe.ratio + 0.01) for label, recipe in recipes.items()
        }
        ladder.add({label: [kl * rng.uniform(0.5, 1.5) for _ in range(3)] for label, kl in truth.items()})
    assert (ladder.choice().ratio, bool(ladder.choice().drift)) == (ratio, gain < 1)
    assert 3 * runs < 4 * ENOUGH_QUESTIONS


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_a_shipped_profile_meets_its_target(path):
    profile = Profile.model_validate_json(path.read_bytes())
    [chosen] = [setting for setting in profile.curve if setting.ratio == profile.recipe.ratio]
    assert chosen.meets(profile.target_kl)


def test_the_small_models_profile_is_found(make_engine):
    assert make_engine(model=SMALL_MODEL).calibrated.drift
