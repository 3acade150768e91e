"""From a selector's scores to the order in which tokens are repaired."""

from collections.abc import Sequence

import torch
from torch import Tensor

LONGEST = 64
"""A longer sentence is scored in parts."""
OWN_WEIGHT = 0.5


def by_distance(scores: Tensor, positions: Tensor, length: int, power: float) -> Tensor:
    """Weights each score by a power of its token's distance from the end of a prompt of `length` tokens.

    Models attend to the nearest text whatever it says, and unweighted scores spend the budget on the last chunks.
    """
    return scores * ((length - positions) ** float(power)).to(scores.device, non_blocking=True)


def by_sentence(scores: Tensor, positions: Tensor, sentences: Sequence[int]) -> Tensor:
    """Gives each token its sentence's mean score: one repaired without its neighbours still reads their stale KV.

    Part of its own score is added, so that a token which draws much attention is repaired in any sentence.
    `positions` are on the host; `sentences` are where each begins.
    """
    index = torch.arange(len(positions))
    begins = torch.isin(positions, torch.tensor(sentences, dtype=positions.dtype)) | (
        positions.roll(1) != positions - 1
    )
    columns = (index - index.where(begins, 0).cummax(0).values) % LONGEST
    rows = (columns == 0).cumsum(0) - 1
    rows, columns, lengths = (part.to(scores.device, non_blocking=True) for part in (rows, columns, rows.bincount()))
    # Summed in a table, since `index_add` on CUDA rounds differently each time and all ranks must choose alike.
    table = scores.new_zeros(len(lengths), LONGEST)
    table[rows, columns] = scores
    return (table.sum(1) / lengths)[rows] + OWN_WEIGHT * scores
