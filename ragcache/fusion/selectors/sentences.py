"""The selector of `auto`: the sentences that the question and the prompt's last token look at.

The question finds the passage in the middle layers, and the last token finds the words to copy in later ones.
Tokens that may become attention sinks rank above them all.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan
from ragcache.fusion.probe import question_attention
from ragcache.fusion.selectors.qcfuse import default_ratio as default_ratio
from ragcache.fusion.sinks import likely_sinks

DEPTHS = (0.44, 0.84)
"""The part of the model's layers that is scored."""
DISTANCE_POWER = 0.25
LONGEST = 64
"""A longer sentence is scored in parts."""


def score(context: Context, plan: Plan) -> Tensor:
    first, last = (depth * context.model.layers for depth in DEPTHS)
    scores = question_attention(context, plan.question, range(int(first), math.ceil(last)), last_row=True).mean(0)
    # Models attend to the nearest text whatever it says, and unweighted scores spend the budget on the last chunks.
    distances = (len(context.tokens) - context.placed) ** DISTANCE_POWER
    scores = by_sentence(scores * distances.to(scores.device, non_blocking=True), context.placed, plan.sentences)
    sinks = likely_sinks(context)
    scores[sinks] += scores.max()
    return scores


def by_sentence(scores: Tensor, positions: Tensor, sentences: Sequence[int]) -> Tensor:
    """Gives each token its sentence's mean score: one repaired without its neighbours still reads their stale KV.

    Its own score is added, so that a token which draws much attention is repaired in any sentence.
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
    return (table.sum(1) / lengths)[rows] + scores
