import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Phi3Config
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding, apply_rotary_pos_emb

from ragcache.fusion.rotation import Rotation

MOVES = st.lists(st.tuples(st.integers(0, 100_000), st.integers(0, 100_000)), min_size=1, max_size=8)


@pytest.mark.parametrize("share", [1.0, 0.5])
@given(moves=MOVES, gain=st.sampled_from([1.0, 1.2]), seed=st.integers(0, 99))
def test_a_key_moved_equals_one_that_transformers_rotated_there(share, moves, gain, seed):
    """YaRN multiplies both tables by a gain."""
    rope = Phi3RotaryEmbedding(Phi3Config(hidden_size=32, num_attention_heads=2, partial_rotary_factor=share))
    plain = torch.randn(1, 2, len(moves), 16, generator=torch.Generator().manual_seed(seed))
    keys, rotations = [], []
    for positions in torch.tensor(moves).T:
        tables = [gain * table for table in rope(plain, positions[None])]
        keys.append(apply_rotary_pos_emb(plain, plain, *tables)[1][0])
        rotations.append(Rotation(*(table[0].chunk(2, -1)[0] for table in tables)))
    stored = rotations[0].undo(keys[0])
    torch.testing.assert_close(stored, plain[0])
    torch.testing.assert_close(rotations[1].apply(stored), keys[1])
