from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ragcache.fusion import attention


@pytest.mark.parametrize("by_products", [False, True])
@pytest.mark.parametrize("bias", [0, 200])
def test_scattered_rows_in_bfloat16_match_dense_attention(monkeypatch, by_products, bias):
    """`bias` is shared by all keys, as in Qwen2, and gives logits that 16 bits cannot tell apart."""
    monkeypatch.setattr(attention, "_HAS_BFLOAT16_PRODUCTS", by_products)
    torch.manual_seed(0)
    positions = torch.cat([torch.arange(20), 20 + torch.randperm(380)[:150].sort().values])
    queries, keys, values = (torch.randn(shape).bfloat16() for shape in [(6, 170, 32), (2, 400, 32), (2, 400, 32)])
    keys[..., 0] += bias
    seen = torch.arange(400) <= positions[:, None]
    expected = scaled_dot_product_attention(queries.double(), keys.double(), values.double(), seen, enable_gqa=True)
    model = SimpleNamespace(device=torch.device("cpu"), dtype=torch.bfloat16)
    actual = attention.TiledAttention(positions, model)(queries, keys, values, 32**-0.5)
    torch.testing.assert_close(actual.double(), expected, atol=0.03, rtol=0)
