"""Finds the smallest share of recomputed tokens whose answers stay within a KL target of full prefill's."""

from collections import defaultdict
from dataclasses import replace

from ragcache.calibration.metrics import mean
from ragcache.fusion.plan import Recipe
from ragcache.profile import Setting

RATIOS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
MIN_QUESTIONS = 12
ENOUGH_QUESTIONS = 120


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
        if not (curve := self.curve()):
            return dict([self._rung(0.0, drift=False), *(self._rung(ratio, self._drift_helps) for ratio in RATIOS)])
        sure = next((setting for setting in curve if setting.meets(self._target)), curve[-1])
        cheaper = [setting for setting in curve if setting.ratio < sure.ratio and setting.kl_low <= self._target]
        in_doubt = [setting for setting in cheaper if setting.questions < ENOUGH_QUESTIONS]
        chosen = [in_doubt[-1], min(in_doubt, key=lambda setting: setting.kl)] if in_doubt else []
        # A few questions may have missed the rare answer that goes far wrong, so a pass has to hold up.
        if sure.questions < min((setting.questions for setting in chosen), default=ENOUGH_QUESTIONS):
            chosen.append(sure)
        return dict(self._rung(setting.ratio, self._drift_helps) for setting in chosen)

    def curve(self) -> list[Setting]:
        """Empty until every ratio has been measured."""
        measured = {ratio: self._measured[self._rung(ratio, self._drift_helps)[0]] for ratio in RATIOS}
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
        return self._rung(min(passing, default=1.0), self._drift_helps)[1]

    @property
    def _drift_helps(self) -> bool:
        corrected, plain = (self._measured[self._rung(0.0, drift)[0]][:MIN_QUESTIONS] for drift in (True, False))
        return len(plain) < MIN_QUESTIONS or sum(corrected) < sum(plain)

    def _rung(self, ratio: float, drift: bool) -> tuple[str, Recipe]:
        recipe = replace(self._fitted, ratio=ratio)
        return (f"{ratio:g}", recipe) if drift else (f"{ratio:g} without drift", replace(recipe, drift=None))
