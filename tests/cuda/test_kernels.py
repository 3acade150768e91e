"""The tuned CUDA path against the plain one: on a GPU if there is one, and else in Triton's interpreter.

Needs only pytest, torch, transformers and safetensors, and downloads nothing: `pytest --noconftest tests/cuda`.
"""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import Bench, main, random_network
from ragcache.fusion.drift import TERMS, pack
from ragcache.fusion.kernels import PLAIN, choose_kernels, compare
from ragcache.fusion.plan import Recipe
from ragcache.fusion.selectors import SELECTORS

pytest.importorskip("triton", reason="Triton is built for Linux only")
from ragcache.fusion.cuda import kernels, programs
from ragcache.fusion.cuda.kernels import TUNED

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if GPU else [])]  # the interpreter has no bfloat16
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
pytestmark = pytest.mark.skipif(not GPU and "TRITON_INTERPRET" not in os.environ, reason="set TRITON_INTERPRET=1")


def stand_in(dtype=torch.float32):
    return SimpleNamespace(device=DEVICE, dtype=dtype)


def tiny_bench(device=DEVICE, layers=3):
    return Bench(random_network("tiny", device, torch.float32, layers), chunks=3, chunk_tokens=40)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 1, 128), (6, 2, 64), (2, 2, 16)])
def test_the_kernels_agree_with_the_plain_ones(dtype, heads, kv_heads, dim):
    compare(TUNED, stand_in(dtype), heads, kv_heads, dim)


def test_the_comparison_notices_a_row_that_sees_one_key_too_few():
    wrong = TUNED._replace(causal=lambda positions, model: TUNED.causal((positions - 1).clamp(min=0), model))
    with pytest.raises(AssertionError):
        compare(wrong, stand_in(torch.float16), 2, 1, 16)


@pytest.mark.parametrize("positions", [[0], [31], [32], [0, 63], [63, 64], list(range(5, 70))])
def test_keys_past_the_last_position_are_never_read(positions):
    torch.manual_seed(0)
    queries = torch.randn(len(positions), 4, 16, device=DEVICE).transpose(0, 1)
    keys, values = torch.randn(2, 2, 128, 16, device=DEVICE)
    keys[:, positions[-1] + 1 :] = values[:, positions[-1] + 1 :] = torch.nan
    actual, expected = (
        each.causal(torch.tensor(positions), stand_in())(queries, keys, values, 0.3) for each in (TUNED, PLAIN)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("selector", ["sentences", "qcfuse", "cacheblend", "block"])
def test_a_fusion_gives_the_plain_paths_logits(selector):
    bench, results = tiny_bench(), []
    for each in (TUNED._replace(layers_at_once=2), PLAIN):
        bench.model.kernels = each
        results.append(bench.fused(bench.on_host, Recipe(selector, 0.3)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
    bench.model.kernels, bench.model.max_rows = TUNED, 100
    torch.testing.assert_close(bench.fused(bench.on_device, Recipe(selector, 1.0)), bench.full(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("selector", SELECTORS)
def test_nothing_is_read_back_from_the_device(selector, monkeypatch):
    """Tensors on the meta device have no data, so whatever would wait for a GPU raises."""
    bench = tiny_bench(torch.device("cpu"))
    bench.model.kernels = TUNED._replace(fetch=PLAIN.fetch)
    bench.network.to("meta")
    bench.model.device = torch.device("meta")
    bench.workspace = type(bench.workspace)(bench.workspace.kv.to("meta"))
    for program in (programs.attend, programs.receive):
        monkeypatch.setattr(program, "run", lambda *arguments, **options: None)
    assert bench.fused(bench.on_host, Recipe(selector, 0.3, drift=pack(torch.ones(3, 2, 2, TERMS, 16)))).is_meta


@pytest.mark.parametrize(("capability", "shared"), [((8, 9), 99 * 1024), ((9, 0), 227 * 1024)])
def test_the_programs_compile_for_real_cards(capability, shared, tmp_path):
    script = Path(__file__).with_name("compile_programs.py")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(script.parents[2])}
    needed = subprocess.check_output([sys.executable, script, *map(str, capability)], env=env)
    assert 0 < max(map(int, needed.split())) <= shared


def test_the_benchmark_runs(capsys):
    main(["--shape", "tiny", "--chunks", "1"])
    assert capsys.readouterr().out.count("memory, ratio") == 6


@needs_gpu
def test_the_tuned_kernels_are_chosen_unless_they_fail(monkeypatch):
    bench = tiny_bench()
    assert bench.model.kernels is TUNED
    monkeypatch.setattr(kernels, "TUNED", TUNED._replace(received=lambda *arguments: 2 * TUNED.received(*arguments)))
    assert choose_kernels(bench.model, bench.network.config) is PLAIN


@needs_gpu
def test_other_lengths_neither_wait_nor_compile():
    network = random_network("tiny", DEVICE, torch.bfloat16, 3)
    compiled = []
    for tokens in (40, 64, 257):
        bench = Bench(network, chunks=3, chunk_tokens=tokens)
        torch.cuda.set_sync_debug_mode("error")
        try:
            bench.fused(bench.on_host, Recipe("sentences", 0.3))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        compiled.append([len(program.device_caches[0][0]) for program in (programs.attend, programs.receive)])
    assert compiled[0] == compiled[-1]
