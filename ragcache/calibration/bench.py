"""The benchmark: each arm answers the questions, or a sample of them, beside full prefill, in one process."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Self, get_args

import torch

from ragcache.backends.embedded.hardware import choose_hardware
from ragcache.calibration.journal import Journal
from ragcache.calibration.metrics import f1
from ragcache.calibration.questions import Question
from ragcache.calibration.templates import TEMPLATES, short_answer_prompt
from ragcache.calibration.trial import PlainTransformers, Teacher, Trial, run_engine
from ragcache.engine import Engine
from ragcache.errors import InputError
from ragcache.fusion.plan import Recipe
from ragcache.options import Message, Options, Policy
from ragcache.policies import MIN_FUSED_TOKENS
from ragcache.store.keys import digest, span_id

FULL = "full prefill"
CONTROLS = ("uncached", "random", "other-dtype")
DEFAULT_ARMS = (
    *("uncached", "exact", "auto", "qcfuse@0.5", "qcfuse@0.15"),
    *("prophetkv", "cacheblend", "epic", "block", "random@0.15"),
)


@dataclass(frozen=True)
class Arm:
    """A policy or a control, written `name` or `name@ratio`. With `/N`, it answers each set's every Nth question.

    `uncached` is `auto` before any KV is stored, `random` picks tokens blindly, and `other-dtype` is full prefill in
    float32 where the model runs in 16 bits and in bfloat16 where it does not, which shows how much is noise.
    """

    label: str
    name: str
    ratio: float | None
    every: int

    @classmethod
    def parse(cls, label: str) -> Self:
        policy, sampled, every = label.partition("/")
        name, _, ratio = policy.partition("@")
        if sampled and not re.fullmatch("[1-9][0-9]{0,8}", every):
            raise InputError(f"In {label!r}, write a whole number behind the slash: /5 is every fifth question.")
        if name not in (known := (*get_args(Policy), *CONTROLS)):
            raise InputError(f"Unknown policy {name!r}. Use one of {', '.join(known)}.")
        return cls(label, name, Options.parse({"ratio": ratio or None}).ratio, int(every or 1))


class Benchmark:
    """`engine` must have a tenant of its own: a passage's KV is stored for it, and erased after its last use."""

    def __init__(self, engine: Engine, arms: Sequence[str], templates: Sequence[str], seed: int) -> None:
        self._engine, self._templates, self._seed = engine, list(templates), seed
        self._arms = [Arm.parse(label) for label in dict.fromkeys(arms)]
        if unknown := set(templates) - TEMPLATES.keys():
            raise InputError(f"Unknown template {min(unknown)!r}. Use one of {', '.join(TEMPLATES)}.")
        self._plain: dict[str, PlainTransformers] = {}

    def run(self, questions: Sequence[Question], path: Path, progress: Callable[[], None]) -> list[dict[str, Any]]:
        """One row for each question. Those that `path` already holds are not run again."""
        if bare := next((question for question in questions if not (question.passages and question.answers)), None):
            raise InputError(f"The question {bare.text!r} has no passages or no answers. A benchmark needs both.")
        engine = self._engine
        settings = {
            "model": engine.backend.identity.fingerprint,
            "backend": engine.settings.backend,
            "memory budget": engine.settings.memory_budget,
            "profile": digest(repr(engine.calibrated)),
            "policies": [arm.label for arm in self._arms],
            "templates": self._templates,
            "seed": self._seed,
        }
        journal = Journal(path, settings)
        rows = {row["id"]: row for row in journal.rows}
        # Turns are counted within each set, or as many sets as templates would each get only one.
        counters = {question.set: count() for question in questions}
        turns = [next(counters[question.set]) for question in questions]
        templates = [self._templates[turn % len(self._templates)] for turn in turns]
        ids = [digest(asdict(question), template) for question, template in zip(questions, templates, strict=True)]
        if set(ids) - rows.keys():
            self._warm_up(questions[0])
        last_uses = {span_id(text): index for index, question in enumerate(questions) for text in question.passages}
        try:
            for index, (name, question, template) in enumerate(zip(ids, questions, templates, strict=True)):
                if name not in rows:
                    arms = [arm for arm in self._arms if turns[index] % arm.every == 0]
                    self._keep_only({span for span, last in last_uses.items() if last >= index})
                    rows[name] = {"id": name} | self._measure(question, template, arms)
                    journal.add(rows[name])
                progress()
        finally:
            self._keep_only(set())
        return [rows[name] for name in ids]

    def _keep_only(self, spans: set[str]) -> None:
        self._engine.drop(self._engine.held().keys() - spans)

    def _warm_up(self, question: Question) -> None:
        settings = self._engine.settings
        if settings.backend == "embedded":
            device, dtype = choose_hardware(settings)
            self._plain[FULL] = PlainTransformers(self._engine, device, dtype)
            if any(arm.name == "other-dtype" for arm in self._arms):
                other = torch.bfloat16 if dtype == torch.float32 else torch.float32
                self._plain["other-dtype"] = PlainTransformers(self._engine, device, other)
        elif any(arm.name == "other-dtype" for arm in self._arms):
            raise InputError("The other-dtype control needs the embedded backend. Leave it out.")
        # Long enough to be fused, since the first fusion may prepare weights of its own.
        # There is an eighth to spare: in a prompt, a token at a copy's edge may merge with its neighbour and not count.
        passage = question.passages[0][:200]
        copies = 2 + MIN_FUSED_TOKENS * 9 // 8 // max(1, len(self._engine.prompts.chunk_tokens(passage).ids))
        self._measure(replace(question, passages=[passage] * copies), self._templates[0], self._arms)

    def _measure(self, question: Question, template: str, arms: Sequence[Arm]) -> dict[str, Any]:
        engine, passages = self._engine, question.shuffled(self._seed)
        messages = short_answer_prompt(template, question.text, passages)
        teacher: Teacher | None = None
        if self._plain:
            full, teacher = self._plain[FULL].run(messages)
        else:
            full = run_engine(engine, messages, (), None, policy="exact")
        trials = {FULL: full}
        for arm in arms:
            if arm.name == "uncached":
                self._keep_only(set())
                trials[arm.label] = self._try(arm, messages, passages, teacher)
        started = time.perf_counter()
        ingested = engine.compute(passages)
        ingest_ms = (time.perf_counter() - started) * 1000
        trials |= {arm.label: self._try(arm, messages, passages, teacher) for arm in arms if arm.label not in trials}
        scored = {label: asdict(trial) | {"f1": f1(trial.text, question.answers)} for label, trial in trials.items()}
        return {
            "set": question.set,
            "template": template,
            "ingest_tokens": ingested,
            "ingest_ms": ingest_ms,
            "arms": scored,
        }

    def _try(self, arm: Arm, messages: list[Message], passages: list[str], teacher: Teacher | None) -> Trial:
        if arm.name == "other-dtype":
            return self._plain[arm.name].run(messages, teacher)[0]
        if arm.name == "random":
            return run_engine(self._engine, messages, passages, teacher, Recipe("random", arm.ratio))
        policy = "auto" if arm.name == "uncached" else arm.name
        return run_engine(self._engine, messages, passages, teacher, policy=policy, ratio=arm.ratio)
