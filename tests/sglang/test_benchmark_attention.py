"""The peers' times are fair only if the attention that the benchmarks give SGLang is right."""

import runpy
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

extend = runpy.run_path(str(Path(__file__).with_name("cpu_platform") / "ragcache_cpu_platform/attention.py"))["extend"]


def test_rows_behind_a_prefix_hit_get_causal_attention():
    torch.manual_seed(0)
    queries, keys, values = torch.randn(20, 4, 8), torch.randn(32, 2, 8), torch.randn(32, 2, 8)
    slots = torch.randperm(32)[None]
    request = (torch.tensor([number]) for number in (0, 20, 15, 5))
    actual = extend(None, None, queries[15:], torch.empty(5, 4, 8), keys, values, slots, *request, scaling=0.3)
    heads = (part.transpose(0, 1)[None] for part in (queries, keys[slots[0, :20]], values[slots[0, :20]]))
    whole = scaled_dot_product_attention(*heads, is_causal=True, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(actual, whole[0].transpose(0, 1)[15:])
