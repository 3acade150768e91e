"""Scores for answers, and intervals for comparing two ways of answering the same questions."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000


def f1(answer: str, truths: Sequence[str]) -> float:
    """Word overlap with the nearest true answer, ignoring case, punctuation and articles, as SQuAD scores it."""
    said, best = _words(answer), 0.0
    for truth in map(_words, truths):
        if shared := (said & truth).total():
            best = max(best, 2 * shared / (said.total() + truth.total()))
    return best


def _words(text: str) -> Counter[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate | None:
    """The ratio of two sums over the same questions, bootstrapped by question. None if the second sum is zero."""
    pairs = np.array([numerators, denominators], dtype=float)
    if not pairs[1].sum():
        return None
    count = pairs.shape[1]
    sums = pairs @ np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLES).T
    ratios = sums[0, sums[1] > 0] / sums[1, sums[1] > 0]
    return Estimate(float(pairs[0].sum() / pairs[1].sum()), *map(float, np.quantile(ratios, [0.025, 0.975])))


def mean(values: Sequence[float]) -> Estimate | None:
    return paired_ratio(values, [1] * len(values))
