import pytest
import torch

from ragcache.fusion.sentences import LONGEST, by_sentence


def test_a_sentence_ends_at_the_next_one_at_a_gap_or_at_the_longest():
    positions = torch.tensor([3, 4, 5, 6, *range(9, 10 + LONGEST)])
    scores = torch.tensor([1.0, 3, 5, 9, *[4] * LONGEST, 1])
    means = [2, 2, 7, 7, *[4] * LONGEST, 1]
    assert by_sentence(scores, positions, [0, 5, 8]).tolist() == pytest.approx(means, abs=0.01)
