"""Finds the smallest share of recomputed tokens whose answers stay within a KL target of full prefill's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ragcache.calibration.metrics import mean
from ragcache.fusion.plan import Recipe
from ragcache.profile import Setting

RATIOS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7)
MIN_QUESTIONS = 12
ENOUGH_QUESTIONS = 120


class _Check(NamedTuple):
    """A field of the recipe is kept if, at `ratio`, it adds less than `allowance` of the target to the KL."""

    ratio: float
    allowance: float
    off: Any


CHECKS = {"drift": _Check(ratio=0.0, allowance=0.0, off=None), "int8": _Check(ratio=0.5, allowance=0.5, off=False)}


class Ladder:
    """Tries every ratio on a few questions; then the cheapest that passes, and two of those below it that might."""

    def __init__(self, fitted: Recipe, target: float) -> None:
        self._fitted, self._target = fitted, target
        self._measured: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, divergences: dict[str, list[float]]) -> None:
        for label, values in divergences.items():
            self._measured[label] += values

    def wanted(self) -> dict[str, Recipe]:
        """What to measure on the next case, by label. Empty once the choice is clear."""
        dropped = self._dropped
        if not (curve := self.curve()):
            controls = [self._rung(CHECKS[name].ratio, [name]) for name in CHECKS if getattr(self._fitted, name)]
            return dict([*controls, *(self._rung(ratio, dropped) for ratio in RATIOS)])
        sure = next((setting for setting in curve if setting.meets(self._target)), curve[-1])
        cheaper = [setting for setting in curve if setting.ratio < sure.ratio and setting.kl_low <= self._target]
        in_doubt = [setting for setting in cheaper if setting.questions < ENOUGH_QUESTIONS]
        chosen = [in_doubt[-1], min(in_doubt, key=lambda setting: setting.kl)] if in_doubt else []
        # A few questions may have missed the rare answer that goes far wrong, so a pass has to hold up.
        if sure.questions < min((setting.questions for setting in chosen), default=ENOUGH_QUESTIONS):
            chosen.append(sure)
        return dict(self._rung(setting.ratio, dropped) for setting in chosen)

    def curve(self) -> list[Setting]:
        """Empty until every ratio has been measured."""
        dropped = self._dropped
        measured = {ratio: self._measured[self._rung(ratio, dropped)[0]] for ratio in RATIOS}
        if min(map(len, measured.values())) < MIN_QUESTIONS:
            return []
        return [
            Setting(ratio=ratio, questions=len(values), kl=kl.value, kl_low=kl.low, kl_high=kl.high)
            for ratio, values in measured.items()
            if (kl := mean(values))
        ]

    def choice(self) -> Recipe:
        """The cheapest recipe that meets the target, or else one that recomputes everything."""
        passing = [setting.ratio for setting in self.curve() if setting.meets(self._target)]
        return self._rung(min(passing, default=1.0), self._dropped)[1]

    @property
    def _dropped(self) -> list[str]:
        return [name for name, check in CHECKS.items() if self._harms(name, check)]

    def _harms(self, name: str, check: _Check) -> bool:
        on, off = (self._measured[self._rung(check.ratio, without)[0]][:MIN_QUESTIONS] for without in ([], [name]))
        return len(off) == MIN_QUESTIONS and sum(on) - sum(off) >= check.allowance * self._target * MIN_QUESTIONS

    def _rung(self, ratio: float, without: Sequence[str]) -> tuple[str, Recipe]:
        recipe = replace(self._fitted, ratio=ratio, **{name: CHECKS[name].off for name in without})
        return " without ".join([f"{ratio:g}", *without]), recipe
