import torch

from ragcache.store.entry import Entry
from ragcache.store.keys import Key, digest

TENANT = digest("tenant")


def key(number, tenant=TENANT):
    return Key(tenant, digest("span", number), digest("content", number))


def entry(seed, dtype=torch.float32, tokens=16):
    kv = torch.randn(3, 2, 2, tokens, 8, generator=torch.Generator().manual_seed(seed)).to(dtype)
    return Entry(list(range(seed, seed + tokens)), kv, torch.tensor([[0, 1, 5], [0, 2, 3], [0, 1, 9]]))


def assert_equal(actual, expected):
    assert actual.tokens == expected.tokens
    for name in ("kv", "anchor_offsets"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))


def last_bit_flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])
