"""CacheBlend (arXiv 2405.16444): how far each stored value is from the true one, in the second layer."""

import torch
from torch import Tensor

from ragcache.fusion.attention import causal
from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan
from ragcache.fusion.protocol import Projections


def default_ratio(context: Context) -> float:
    return 0.15


def score(context: Context, plan: Plan) -> Tensor:
    model = context.model
    rows = torch.arange(context.prefix, context.pieces[-1].end)
    distances = []

    def attend(new: Projections) -> Tensor | None:
        if new.layer == min(1, model.layers - 1):
            error = new.values[:, context.placement.slots - context.prefix] - context.placement.layer(new.layer)[1]
            distances.append(error.float().square().sum((0, 2)))
            return None
        exact = context.cache.read(new.layer, context.prefix)
        keys, values = (torch.cat(pair, 1) for pair in zip(exact, (new.keys, new.values), strict=True))
        return causal(rows, model, keys.shape[1])(new.queries, keys, values, new.scale)

    model.run(context.tokens[rows], rows, attend)
    return model.all_ranks(torch.stack(distances)).sum(0)
