"""Question files: JSON Lines of `{"id", "question", "answers": [...], "passages": [{"title", "text"}]}`."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from ragcache.errors import InputError


@dataclass(frozen=True)
class Question:
    id: str
    set: str
    text: str
    answers: list[str]
    passages: list[str]
    supporting: Sequence[str] = ()
    """The passages that are known to hold the answer."""

    def shuffled(self, seed: int) -> list[str]:
        """The passages in an order that depends on the question and the seed alone."""
        return random.Random(f"{seed} {self.id}").sample(self.passages, len(self.passages))


class _Passage(BaseModel):
    title: str | None = None
    text: str
    supporting: bool = False


class _Line(BaseModel, coerce_numbers_to_str=True):
    id: str | None = None
    question: str = Field(min_length=1)
    answers: list[str] = []
    passages: list[_Passage] = []


def read_questions(paths: Sequence[Path]) -> list[Question]:
    """Takes from the files in turn, so that any leading part covers them evenly. Raises InputError."""
    rounds = zip_longest(*map(_read, paths))
    return [question for questions in rounds for question in questions if question]


def _read(path: Path) -> list[Question]:
    try:
        data = path.read_bytes()
        lines = data.decode(json.detect_encoding(data)).split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Give a JSON Lines file in UTF-8.") from None
    questions = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = _Line.model_validate_json(line)
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f", {part}" for part in problem["loc"])
            raise InputError(
                f"{path}, line {number}{where}: {problem['msg']}. Each line must be one question."
            ) from None
        passages = [f"{part.title}\n{part.text}" if part.title else part.text for part in row.passages]
        supporting = [text for text, part in zip(passages, row.passages, strict=True) if part.supporting]
        name = f"{path.stem}:{number}:{row.id}"
        questions.append(Question(name, path.stem, row.question, row.answers, passages, supporting))
    if not questions:
        raise InputError(f"{path} holds no questions. Give a JSON Lines file with one on each line.")
    return questions
