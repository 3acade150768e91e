"""Selectors rank the placed tokens; the best-ranked share is recomputed. Each is one module."""

from typing import Protocol

from torch import Tensor

from ragcache.fusion.context import Context
from ragcache.fusion.plan import Plan
from ragcache.fusion.selectors import block, cacheblend, epic, prophetkv, qcfuse, random, sentences


class Selector(Protocol):
    def default_ratio(self, context: Context) -> float:
        """The share to recompute when the recipe names none."""

    def score(self, context: Context, plan: Plan) -> Tensor:
        """One score for each of `context.placed`, on any device; the same on every rank."""


SELECTORS: dict[str, Selector] = {
    "sentences": sentences,
    "qcfuse": qcfuse,
    "prophetkv": prophetkv,
    "cacheblend": cacheblend,
    "epic": epic,
    "block": block,
    "random": random,
}
