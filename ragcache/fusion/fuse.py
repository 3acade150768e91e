"""The fuse step: place, select, repair."""

from typing import NamedTuple

from torch import Tensor

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan
from ragcache.fusion.protocol import send
from ragcache.fusion.selectors import SELECTORS


class Repair(NamedTuple):
    chosen: Tensor
    """The recomputed positions, on the device."""
    scores: Tensor | None
    """The selector's score for each placed token, if it was asked."""
    hidden: Tensor | None
    """The last token's final hidden state, if `output` was wanted."""


def fuse(context: Context, plan: Plan, *, output: bool) -> Repair:
    """Fills the cache. Without `output` the tokens after the last piece are left for the engine's own forward pass."""
    if plan.recipe.int8 and plan.recipe.ratio != 1:
        context.use_int8()
    chosen, scores = select(context, plan)
    hidden = context.compute(len(context.tokens) if output else context.pieces[-1].end, chosen, output=output)
    for layer in range(context.model.layers):  # if no token was run
        context.placement.place(layer)
    return Repair(chosen, scores, hidden)


def select(context: Context, plan: Plan) -> tuple[Tensor, Tensor | None]:
    """The placed positions to recompute, one global top share of the selector's scores; and those scores."""
    recipe, placed = plan.recipe, context.placement.slots
    selector = SELECTORS[recipe.selector]
    ratio = selector.default_ratio(context) if recipe.ratio is None else recipe.ratio
    count = round(ratio * len(placed))
    if count in (0, len(placed)):
        return placed[:count], None
    scores = send(selector.score(context, plan), context.model).float()
    return placed[scores.topk(count, sorted=False).indices], scores
