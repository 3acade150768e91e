import json

import pytest
import torch

from ragcache import InputError
from ragcache.backends.embedded import hardware
from ragcache.calibration.bench import DEFAULT_ARMS, FULL
from ragcache.calibration.metrics import f1, paired_ratio
from ragcache.calibration.questions import read_questions


def test_every_policy_is_measured_beside_full_prefill(ragcache, tmp_path):
    arms = json.loads(ragcache("bench", "--limit", 1, "--json").stdout)["pooled"]["arms"]
    assert list(arms) == [FULL, *DEFAULT_ARMS]
    assert [label for label, arm in arms.items() if arm["kl"]["value"] < 1e-4] == [FULL, "uncached", "exact"]
    assert arms["random@0.15"]["recomputed_share"] == pytest.approx(0.15, abs=0.001)
    assert (tmp_path / "ragcache-bench/plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_resumes_and_refuses_other_settings(ragcache, question_file, tmp_path):
    command = "bench", question_file, "--policy", "qcfuse@1", "--template", "system", "--template", "numbered"
    ragcache(*command, "--limit", 2)
    results = tmp_path / "ragcache-bench/results.jsonl"
    before = results.read_text()
    results.write_text(before + '{"id": "torn')
    assert "All: 3 questions" in ragcache(*command, "--limit", 3).stdout
    assert results.read_text().startswith(before)
    assert len(results.read_text().splitlines()) == 4
    with pytest.raises(InputError, match="other policies"):
        ragcache(*command, "--policy", "block")


def test_a_policy_can_answer_a_sample_and_uncached_never_finds_kv(ragcache, question_file, tmp_path):
    options = "--policy", "block", "--policy", "uncached/2", "--limit", 3, "--json"
    arms = json.loads(ragcache("bench", question_file, *options).stdout)["pooled"]["arms"]
    assert {label: arm["questions"] for label, arm in arms.items()} == {FULL: 3, "uncached/2": 2, "block": 3}
    rows = [json.loads(line) for line in (tmp_path / "ragcache-bench/results.jsonl").read_text().splitlines()[1:]]
    assert [row["arms"]["uncached/2"]["reused_tokens"] for row in rows[::2]] == [0, 0]
    assert all(row["arms"]["block"]["reused_tokens"] for row in rows)


def test_the_noise_control_strays_a_little_and_emulation_rounds_like_bfloat16(ragcache, monkeypatch):
    monkeypatch.setattr(hardware, "_has_bfloat16", lambda: False)
    arms = json.loads(ragcache("bench", "--policy", "other-dtype", "--limit", 1, "--json").stdout)["pooled"]["arms"]
    assert arms[FULL]["kl"]["value"] == 0 < arms["other-dtype"]["kl"]["value"] < 0.05

    rows, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with hardware.quick_emulation(rows.device, rows.dtype):
        emulated = torch.nn.functional.linear(rows, weight)
    torch.testing.assert_close(emulated, torch.nn.functional.linear(rows, weight))


@pytest.mark.parametrize(
    "option", [("--policy", "best"), ("--policy", "block@2"), ("--policy", "block/0"), ("--template", "none")]
)
def test_a_bad_option_is_named(ragcache, option):
    with pytest.raises(InputError, match=r"best|ratio|slash|none"):
        ragcache("bench", *option)


def test_the_check_command_on_the_embedded_backend(ragcache):
    steps = json.loads(ragcache("check", "--json").stdout)["steps"]
    assert [(step["name"], step["passed"]) for step in steps[:3]] == [
        ("connection", True),
        ("ratio 1.0", True),
        ("reuse", True),
    ]


def test_a_question_file_as_windows_saves_it_and_a_broken_one(question_file):
    clean, text = read_questions([question_file]), question_file.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        question_file.write_text(text, encoding=encoding, newline="\r\n")
        assert read_questions([question_file]) == clean
    question_file.write_text(text + '{"answers": []}\n')
    with pytest.raises(InputError, match="line 25, question: Field required"):
        read_questions([question_file])


def test_f1_and_its_interval():
    assert f1("The North harbour.", ["south", "north  Harbour"]) == 1
    assert f1("north harbour pier", ["north"]) == 0.5
    assert f1("", ["north"]) == 0
    paired = paired_ratio([2, 20, 200], [1, 10, 100])
    assert (paired.low, paired.value, paired.high) == (2, 2, 2)
    spread = paired_ratio([1, 0] * 200, [1] * 400)
    assert (spread.low, spread.high) == pytest.approx((0.451, 0.549), abs=0.01)
