"""The fuse step: place, select, repair."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan
from ragcache.fusion.selectors import SELECTORS


class Repair(NamedTuple):
    chosen: Tensor
    """The recomputed positions."""
    scores: Tensor | None
    """The selector's score for each placed token, if it was asked."""
    hidden: Tensor | None
    """The last token's final hidden state, if `output` was wanted."""


def fuse(context: Context, plan: Plan, *, output: bool) -> Repair:
    """Fills the cache. Without `output` the tokens after the last piece are left for the engine's own forward pass."""
    chosen, scores = select(context, plan)
    fresh = context.fresh if output else context.fresh[context.fresh < context.pieces[-1].end]
    rows = torch.cat([chosen, fresh]).sort().values
    hidden = context.compute(rows, output=output) if len(rows) else None
    context.place_remaining()
    return Repair(chosen, scores, hidden)


def select(context: Context, plan: Plan) -> tuple[Tensor, Tensor | None]:
    """The placed positions to recompute, one global top share of the selector's scores; and those scores."""
    recipe, placed = plan.recipe, context.placed
    selector = SELECTORS[recipe.selector]
    ratio = selector.default_ratio(context) if recipe.ratio is None else recipe.ratio
    count = round(ratio * len(placed))
    if count in (0, len(placed)):
        return placed[:count], None
    scores = selector.score(context, plan).cpu()  # the one wait for the device: the choice shapes the next pass
    return placed[smooth(scores, recipe.smoothing).topk(count, sorted=False).indices], scores


def smooth(scores: Tensor, reach: int) -> Tensor:
    """The mean of each score and its `reach` neighbours on either side."""
    return avg_pool1d(scores[None].float(), 2 * reach + 1, 1, reach, count_include_pad=False)[0]
