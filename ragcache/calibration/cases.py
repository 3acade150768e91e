"""The prompts that calibration measures on. Questions share passages, so that one full prefill serves several."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

from ragcache.calibration.questions import Question
from ragcache.calibration.templates import short_answer_prompt
from ragcache.calibration.trial import run_engine
from ragcache.engine import Engine
from ragcache.options import Message
from ragcache.store.keys import digest

QUESTIONS_PER_CASE = 4
TEMPLATES = ("ask", "system")
"""Both put the question last, so the prefix cache holds all that a case's questions share."""

Retrieve = Callable[[str], list[str]]


@dataclass(frozen=True)
class Case:
    passages: list[str]
    prompts: list[list[Message]]


class Cases:
    """Made when asked for, and the same each time. `sources` are questions, or passages to write questions about."""

    def __init__(
        self, engine: Engine, sources: Sequence[Question | str], retrieve: Retrieve | None, tokens: int
    ) -> None:
        self._engine, self._sources, self._retrieve = engine, sources, retrieve
        self._tokens = tokens
        self.identity = digest(tokens, [source if isinstance(source, str) else source.text for source in sources])
        self._unused, self._groups = list(sources), list[list[Question | str]]()

    def __len__(self) -> int:
        return len(self._sources) // QUESTIONS_PER_CASE

    def case(self, index: int, length: float = 1.0) -> Case:
        """`length` scales the number of tokens."""
        while len(self._groups) <= index:
            self._groups.append(self._next_group())
        questions = [self._complete(source) for source in self._groups[index]]
        # Each question's own passages go in first, and those that only look relevant fill the rest.
        needed = chain.from_iterable(question.supporting for question in questions)
        others = chain.from_iterable(zip_longest(*(question.passages for question in questions)))
        passages, room = [], min(length * self._tokens, self._engine.context_window - 512)
        for text in filter(None, dict.fromkeys(chain(needed, others))):
            if (size := len(self._engine.prompts.chunk_tokens(text).ids)) <= room:
                passages.append(text)
                room -= size
        rng = random.Random(index)
        rng.shuffle(passages)
        template = rng.choice(TEMPLATES)
        return Case(passages, [short_answer_prompt(template, question.text, passages) for question in questions])

    def _next_group(self) -> list[Question | str]:
        """A source of the least used file, with those that its passages answer, as retrieval would bring them."""
        used = Counter(_origin(group[0]) for group in self._groups)
        first = min(self._unused, key=lambda source: used[_origin(source)])
        near = set(first.passages if isinstance(first, Question) else self._retrieve(first) if self._retrieve else ())

        def distance(source: Question | str) -> tuple[bool, ...]:
            own = [source] if isinstance(source, str) else source.supporting
            return source is not first, near.isdisjoint(own), _origin(source) != _origin(first)

        group = sorted(self._unused, key=distance)[:QUESTIONS_PER_CASE]
        for source in group:
            self._unused.remove(source)
        return group

    def _complete(self, source: Question | str) -> Question:
        question = Question("", "", self._ask_about(source), [], [], [source]) if isinstance(source, str) else source
        if not question.passages and self._retrieve:
            question = replace(question, passages=self._retrieve(question.text))
        return question

    def _ask_about(self, passage: str) -> str:
        opening = random.Random(passage).choice(["What", "What", "Which", "Who", "When", "Where", "How many"])
        request = f"{passage}\n\nWrite one short question that the passage above answers with a name, date or number."
        messages = [{"role": "user", "content": request}, {"role": "assistant", "content": f"Question: {opening}"}]
        rest = run_engine(self._engine, messages, (), None, policy="exact", max_tokens=32, stop=["?", "\n"]).text
        return f"{opening}{rest}?"


def _origin(source: Question | str) -> str:
    return "" if isinstance(source, str) else source.set
