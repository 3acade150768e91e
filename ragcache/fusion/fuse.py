"""The fuse step: place, select, repair."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan
from ragcache.fusion.selectors import SELECTORS


def fuse(context: Context, plan: Plan, *, output: bool) -> tuple[Tensor, Tensor | None]:
    """Fills the cache. Returns the recomputed positions and, with `output`, the last token's final hidden state.

    Without `output` the tokens after the last piece are left for the engine's own forward pass.
    """
    chosen = select(context, plan)
    fresh = context.fresh
    if not output:
        fresh = fresh[: len(fresh) - (len(context.tokens) - context.pieces[-1].end)]
    rows = torch.cat([chosen, fresh]).sort().values
    hidden = context.compute(rows, output=output) if len(rows) else None
    context.place_remaining()
    return chosen, hidden


def select(context: Context, plan: Plan) -> Tensor:
    """The placed positions to recompute: one global top share of the selector's scores."""
    recipe, placed = plan.recipe, context.placed
    selector = SELECTORS[recipe.selector]
    ratio = selector.default_ratio(context) if recipe.ratio is None else recipe.ratio
    count = round(ratio * len(placed))
    if count in (0, len(placed)):
        return placed[:count]
    return placed[smooth(selector.score(context, plan), recipe.smoothing).topk(count, sorted=False).indices]


def smooth(scores: Tensor, reach: int) -> Tensor:
    """The mean of each score and its `reach` neighbours on either side."""
    return avg_pool1d(scores[None].float(), 2 * reach + 1, 1, reach, count_include_pad=False)[0]
