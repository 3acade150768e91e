"""ProphetKV (arXiv 2602.02579): the question's attention over the whole cache, in every layer."""

from torch import Tensor

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan
from ragcache.fusion.probe import question_attention


def default_ratio(context: Context) -> float:
    return 0.2


def score(context: Context, plan: Plan) -> Tensor:
    return question_attention(context, plan.question, range(context.model.layers)).mean(0)
