"""QCFuse (arXiv 2606.05875): the question's attention at a few critical layers."""

from torch import Tensor

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan
from ragcache.fusion.probe import question_attention


def default_ratio(context: Context) -> float:
    return 0.5


def score(context: Context, plan: Plan) -> Tensor:
    layers = set(plan.recipe.layers) or {context.model.layers // 2}
    # Anchors only save I/O, so KV that is already in memory is probed whole.
    anchors = plan.recipe.anchors and not context.placement.resident
    return question_attention(context, plan.question, layers, anchors=anchors).mean(0)
