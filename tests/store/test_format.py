import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ragcache.store.entry import DamagedEntryError
from ragcache.store.format import EntryFile, from_bytes, serialise
from tests.store.support import assert_equal, entry, key

DATA = serialise(key(0), entry(0))


def opened(data, name=0):
    return EntryFile(key(name), from_bytes(data))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_entry_comes_back_as_it_was(dtype):
    file = opened(serialise(key(0), entry(0, dtype)))
    assert all(map(torch.equal, file.anchors(), entry(0, dtype).anchors()))
    assert_equal(file.whole(), entry(0, dtype))


def test_a_layer_and_the_anchors_load_alone():
    file = opened(DATA.replace(entry(0).kv[2].numpy().tobytes(), bytes(entry(0).kv[2].nbytes)))
    assert torch.equal(file.layers(slice(2)), entry(0).kv[:2])
    assert all(map(torch.equal, file.anchors(), entry(0).anchors()))
    with pytest.raises(DamagedEntryError, match=r"layers\.002 fails its checksum"):
        file.layers(slice(2, 3))


@given(st.integers(0, len(DATA) - 1) | st.integers(0, 1200), st.integers(0, 7))
def test_a_flipped_bit_is_noticed_or_harmless(position, bit):
    damaged = bytearray(DATA)
    damaged[position] ^= 1 << bit
    try:
        file = opened(damaged)
        whole, anchors = file.whole(), file.anchors()
    except DamagedEntryError:
        return
    assert_equal(whole, entry(0))
    assert all(map(torch.equal, anchors, entry(0).anchors()))


@given(st.integers(0, len(DATA) - 1).map(lambda size: DATA[:size]) | st.binary())
def test_a_truncated_or_foreign_file_is_refused(data):
    with pytest.raises(DamagedEntryError):
        opened(data).whole()


def test_another_entrys_file_and_another_version_are_refused():
    with pytest.raises(DamagedEntryError, match="checksum"):
        opened(DATA, name=1)
    with pytest.raises(DamagedEntryError, match="not format 1"):
        opened(DATA.replace(b'"format":"1"', b'"format":"2"'))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_halves_the_bytes_and_is_within_a_step_of_each_channel(dtype):
    original = entry(0, dtype, tokens=400)
    original.kv[..., 3] *= 50
    data = serialise(key(0), original, int8=True)
    assert len(data) < 0.6 * len(serialise(key(0), entry(0, torch.bfloat16, tokens=400)))
    restored = opened(data).whole().kv
    assert restored.dtype == dtype
    assert ((restored - original.kv).abs() <= original.kv.abs().amax(3, keepdim=True) / 100).all()
