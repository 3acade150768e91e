"""Calibration: fits a recipe on some prompts, then finds on others how little it can recompute."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ragcache.backends.embedded.decoding import Decoding
from ragcache.calibration.cases import QUESTIONS_PER_CASE, Case, Cases
from ragcache.calibration.journal import Journal
from ragcache.calibration.ladder import MIN_QUESTIONS, Ladder
from ragcache.calibration.observe import fitted_recipe, observe
from ragcache.calibration.trial import Teacher, run_engine
from ragcache.engine import Engine
from ragcache.errors import InputError, UnfusableModelError
from ragcache.fusion.plan import Recipe
from ragcache.profile import Profile
from ragcache.store.keys import span_id

JOURNAL_FILE = "calibration.jsonl"
FITTING_CASES = 16
MIN_CASES = 2 + MIN_QUESTIONS // QUESTIONS_PER_CASE


class Calibration:
    """`engine` is an embedded one with a tenant of its own. The journal in `folder` holds numbers, and no text."""

    def __init__(self, engine: Engine, cases: Cases, folder: Path, target_kl: float) -> None:
        if reason := engine.backend.checkpoint.unfusable:
            raise UnfusableModelError(engine.model, reason)
        if len(cases) < MIN_CASES:
            raise InputError(
                f"Calibration needs {MIN_CASES * QUESTIONS_PER_CASE} questions, or as many chunks. Give it more."
            )
        self._engine, self._cases, self._target = engine, cases, target_kl
        self._journal = Journal(folder / JOURNAL_FILE, {"model": engine.binding, "questions": cases.identity})
        self._fitting = min(FITTING_CASES, len(cases) - MIN_QUESTIONS // QUESTIONS_PER_CASE)
        self.finished = False
        """Whether more time would change nothing."""

    def run(self, seconds: float, progress: Callable[[str], None]) -> Profile | None:
        """Starts no case after `seconds`. None if that was too short for any choice; a later run goes on from there."""
        deadline, journal = time.monotonic() + seconds, self._journal
        while (done := len(journal.rows)) < self._fitting:
            if time.monotonic() > deadline:
                return None
            progress(f"Fitting on prompt {done + 1} of {self._fitting}")
            with self._stored(done) as case:
                journal.add(observe(self._engine, case))

        fitted = fitted_recipe(journal.rows[: self._fitting], len(self._engine.prompts.framing.lead_in))
        ladder = Ladder(fitted, self._target)
        for row in journal.rows[self._fitting :]:
            ladder.add(row)
        while (recipes := ladder.wanted()) and (done := len(journal.rows)) < len(self._cases):
            if time.monotonic() > deadline:
                break
            progress(f"Trying ratios {', '.join(recipes)} on held-out prompt {done - self._fitting + 1}")
            with self._stored(done) as case:
                journal.add(self._divergences(case, recipes))
            ladder.add(journal.rows[-1])
        else:
            self.finished = True
        if not (curve := ladder.curve()):
            return None
        made_for = {"model": self._engine.model, "binding": self._engine.binding}
        return Profile(**made_for, target_kl=self._target, curve=curve, recipe=ladder.choice())

    @contextmanager
    def _stored(self, index: int) -> Iterator[Case]:
        case = self._cases[index]
        self._engine.compute(case.passages)
        try:
            yield case
        finally:
            self._engine.drop([span_id(text) for text in case.passages])

    def _divergences(self, case: Case, recipes: dict[str, Recipe]) -> dict[str, list[float | None]]:
        engine, teachers, found = self._engine, [], defaultdict(list)

        def teach(decoding: Decoding) -> None:
            teachers.append(Teacher.continuing(decoding, engine.backend.checkpoint))

        for messages in case.prompts:
            run_engine(engine, messages, (), None, look=teach, policy="exact", max_tokens=1, prefix_cache=True)
            for label, recipe in recipes.items():
                found[label].append(run_engine(engine, messages, case.passages, teachers[-1], recipe, max_tokens=1).kl)
        return found
