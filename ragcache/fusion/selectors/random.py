"""The benchmark's control: a selector earns its cost only by beating this one at the same ratio."""

import torch
from torch import Tensor

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan


def default_ratio(context: Context) -> float:
    return 0.15


def score(context: Context, plan: Plan) -> Tensor:
    generator = torch.Generator().manual_seed(len(context.tokens))
    return torch.rand(len(context.placed), generator=generator)
