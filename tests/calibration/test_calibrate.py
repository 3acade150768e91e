import itertools
import json
import random
from types import SimpleNamespace

import pytest

from ragcache import InputError
from ragcache.calibration import calibrate
from ragcache.calibration.ladder import ENOUGH_QUESTIONS, Ladder
from ragcache.fusion.plan import Recipe
from ragcache.profile import SHIPPED, Profile
from ragcache.prompt.rag import rag_messages
from tests.support import SMALL_MODEL, passage, run, save_tiny_model

PASSAGES = [passage(seed, 150) for seed in range(4)]
MESSAGES = rag_messages("Which one?", PASSAGES)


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
    for number in range(20):
        (tmp_path / f"docs/{number}.md").write_text(passage(number))
    ragcache("ingest", "docs")
    assert "`auto` will recompute" in ragcache("calibrate", "--tokens", 128).stdout
    assert Profile.model_validate_json((tmp_path / "kb/profile.json").read_bytes()).curve[0].questions == 12


def test_too_few_questions_are_refused(ragcache, question_file):
    question_file.write_text(question_file.read_text().splitlines()[0])
    with pytest.raises(InputError, match="needs 20 questions"):
        ragcache("calibrate", question_file)


@pytest.mark.parametrize(("gain", "ratio"), [(0.5, 0.15), (2.0, 0.3)])
def test_the_ladder_settles_on_the_cheapest_ratio_that_passes(gain, ratio):
    """`gain` is what the drift correction does to the KL."""
    rng, ladder, runs = random.Random(0), Ladder(Recipe("qcfuse", drift="AAAA"), 0.03), 0
    while recipes := ladder.wanted():
        runs += len(recipes)
        truth = {
            label: (gain if recipe.drift else 1) * 0.008 / (recipe.ratio + 0.01) for label, recipe in recipes.items()
        }
        ladder.add({label: [kl * rng.uniform(0.5, 1.5) for _ in range(4)] for label, kl in truth.items()})
    assert (ladder.choice().ratio, bool(ladder.choice().drift)) == (ratio, gain < 1)
    assert runs < ENOUGH_QUESTIONS


@pytest.mark.parametrize(("noise", "kept"), [(0.003, True), (0.02, False)])
def test_the_ladder_drops_int8_that_takes_much_of_the_target(noise, kept):
    ladder = Ladder(Recipe("sentences", int8=True), 0.03)
    while recipes := ladder.wanted():
        ladder.add({label: [0.004 / (one.ratio + 0.01) + noise * one.int8] * 4 for label, one in recipes.items()})
    assert (ladder.choice().ratio, ladder.choice().int8) == (0.15, kept)


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_a_shipped_profile_meets_its_target(path):
    profile = Profile.model_validate_json(path.read_bytes())
    [chosen] = [setting for setting in profile.curve if setting.ratio == profile.recipe.ratio]
    assert chosen.meets(profile.target_kl)


def test_the_small_models_profile_is_found(make_engine):
    assert make_engine(model=SMALL_MODEL).calibrated.drift
