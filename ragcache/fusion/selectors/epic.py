"""EPIC (arXiv 2410.15332): the first tokens of each chunk."""

import torch
from torch import Tensor

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan

LEADING_TOKENS = 32


def default_ratio(context: Context) -> float:
    return sum(min(LEADING_TOKENS, piece.end - piece.start) for piece in context.pieces) / len(context.placed)


def score(context: Context, plan: Plan) -> Tensor:
    return -torch.cat([torch.arange(piece.end - piece.start) for piece in context.pieces])
