"""Block attention: stored KV as it is. Given a ratio, it repairs from the start of the prompt."""

from torch import Tensor

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan


def default_ratio(context: Context) -> float:
    return 0.0


def score(context: Context, plan: Plan) -> Tensor:
    return -context.placed
