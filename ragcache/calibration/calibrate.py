"""Calibration: fits and trains a recipe on some prompts, then finds on others how little it can recompute."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ragcache.backends.embedded.decoding import Decoding
from ragcache.backends.embedded.hardware import choose_hardware, gains_from_int8
from ragcache.calibration.cases import QUESTIONS_PER_CASE, Case, Cases
from ragcache.calibration.distil import Distiller
from ragcache.calibration.journal import Journal, Row
from ragcache.calibration.ladder import MIN_QUESTIONS, Ladder
from ragcache.calibration.observe import fit, observe
from ragcache.calibration.trial import Teacher, run_engine
from ragcache.engine import Engine
from ragcache.errors import InputError, UnfusableModelError
from ragcache.profile import Profile
from ragcache.store.keys import span_id

JOURNAL_FILE = "calibration.jsonl"
FITTING_CASES = 7
TRAINING_CASES = 35
LENGTHS = (1.0, 0.5, 0.5, 1.0, 0.5, 0.5, 2.5)
"""The drift depends on position, so it learns from prompts shorter and longer than those that it is measured on."""
FIRST_CASES = MIN_QUESTIONS // QUESTIONS_PER_CASE
MIN_CASES = 2 + FIRST_CASES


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
        spare = len(cases) - FIRST_CASES
        self._fitting = min(FITTING_CASES, spare)
        self._training = min(TRAINING_CASES, (spare - self._fitting) * 2 // 3)
        self._learning = self._fitting + self._training
        self.finished = False
        """Whether more time would change nothing."""

    def run(self, seconds: float, progress: Callable[[str], None]) -> Profile | None:
        """Starts no case after `seconds`. None if that was too short for any choice; a later run goes on from there."""
        deadline, journal = time.monotonic() + seconds, self._journal

        def rows(doing: str, indices: range, measure: Callable[[Case], Row]) -> Iterator[Row]:
            """Those that the journal has, then new ones until the time is up."""
            for number, index in enumerate(indices, 1):
                if index == len(journal.rows):
                    if time.monotonic() > deadline:
                        return
                    progress(f"{doing} on prompt {number} of {len(indices)}")
                    with self._stored(index) as case:
                        journal.add(measure(case))
                yield journal.rows[index]

        observed = list(rows("Fitting", range(self._fitting), partial(observe, self._engine)))
        if len(observed) < self._fitting:
            return None
        distiller = Distiller(self._engine, fit(observed), self._training)
        for row in rows("Training", range(self._fitting, self._learning), distiller.measure):
            distiller.add(row)
        if len(journal.rows) < self._learning:
            return None

        int8 = gains_from_int8(*choose_hardware(self._engine.settings))
        ladder = Ladder(replace(distiller.recipe(), int8=int8), self._target)
        # If the ladder drops a part of the recipe it starts again, on the first held-out cases if no others are left.
        held_out = range(self._learning, len(self._cases) + FIRST_CASES)
        for index, row in enumerate(rows("Trying ratios", held_out, partial(self._climb, ladder)), held_out.start):
            ladder.add(row)
            self.finished = not ladder.wanted() or (index + 1 >= len(self._cases) and bool(ladder.curve()))
            if self.finished and index + 1 == len(journal.rows):
                break
        if not (curve := ladder.curve()):
            return None
        made_for = {"model": self._engine.model, "binding": self._engine.binding}
        return Profile(**made_for, target_kl=self._target, curve=curve, recipe=ladder.choice())

    @contextmanager
    def _stored(self, index: int) -> Iterator[Case]:
        if index >= len(self._cases):
            index += self._learning - len(self._cases)
        case = self._cases.case(index, LENGTHS[index % len(LENGTHS)] if index < self._learning else 1.0)
        self._engine.compute(case.passages)
        try:
            yield case
        finally:
            self._engine.drop([span_id(text) for text in case.passages])

    def _climb(self, ladder: Ladder, case: Case) -> Row:
        """The KL of each of the case's questions, under each recipe that the ladder wants."""
        engine, recipes, teachers, found = self._engine, ladder.wanted(), [], defaultdict(list)

        def teach(decoding: Decoding) -> None:
            teachers.append(Teacher.continuing(decoding, engine.backend.checkpoint))

        for messages in case.prompts:
            run_engine(engine, messages, (), None, look=teach, policy="exact", max_tokens=1, prefix_cache=True)
            for label, recipe in recipes.items():
                found[label].append(run_engine(engine, messages, case.passages, teachers[-1], recipe, max_tokens=1).kl)
        return found
