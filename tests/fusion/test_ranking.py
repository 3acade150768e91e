import pytest
import torch

from ragcache.fusion.ranking import LONGEST, by_distance, by_sentence


def test_a_sentence_ends_at_the_next_one_at_a_gap_or_at_the_longest():
    positions = torch.tensor([3, 4, 5, 6, *range(9, 10 + LONGEST)])
    scores = torch.tensor([1.0, 3, 5, 9, *[4] * LONGEST, 1])
    means = torch.tensor([2, 2, 7, 7, *[4] * LONGEST, 1])
    assert by_sentence(scores, positions, [0, 5, 8]).tolist() == pytest.approx((means + scores / 2).tolist())


def test_distance_weights_favour_the_tokens_far_from_the_end():
    scores, positions = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 84, 99])
    assert by_distance(scores, positions, 100, 0.5).tolist() == [10, 8, 3]
    assert by_distance(scores, positions, 100, 0).tolist() == scores.tolist()
