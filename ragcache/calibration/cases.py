"""The prompts that calibration measures on. Questions share passages, so that one full prefill serves several."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

from ragcache.calibration.questions import Question
from ragcache.calibration.templates import short_answer_prompt
from ragcache.calibration.trial import run_engine
from ragcache.engine import Engine
from ragcache.options import Message
from ragcache.store.keys import digest

QUESTIONS_PER_CASE = 3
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
        self._tokens = min(tokens, engine.context_window - 512)
        self.identity = digest(self._tokens, [source if isinstance(source, str) else source.text for source in sources])

    def __len__(self) -> int:
        return len(self._sources) // QUESTIONS_PER_CASE

    def __getitem__(self, index: int) -> Case:
        sources = self._sources[index * QUESTIONS_PER_CASE :][:QUESTIONS_PER_CASE]
        questions = [self._complete(source) for source in sources]
        # Each question's own passages go in first, and those that only look relevant fill the rest.
        needed = chain.from_iterable(question.supporting for question in questions)
        others = chain.from_iterable(zip_longest(*(question.passages for question in questions)))
        passages, room = [], self._tokens
        for text in filter(None, dict.fromkeys(chain(needed, others))):
            if (size := len(self._engine.prompts.chunk_tokens(text).ids)) <= room:
                passages.append(text)
                room -= size
        random.Random(index).shuffle(passages)
        template = TEMPLATES[index % len(TEMPLATES)]
        return Case(passages, [short_answer_prompt(template, question.text, passages) for question in questions])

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
