"""The record of a long run, from which it resumes."""

import base64
import json
from pathlib import Path
from typing import Any

from safetensors.torch import load, save
from torch import Tensor

from ragcache.errors import InputError

Row = dict[str, Any]


def to_text(tensor: Tensor) -> str:
    return base64.b64encode(save({"": tensor.contiguous()})).decode()


def from_text(text: str) -> Tensor:
    return load(base64.b64decode(text))[""]


class Journal:
    """JSON Lines: the run's settings, then one row for each finished step. A torn last line is dropped."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        with path.open("a+b") as file:
            file.seek(0)
            whole, newline, _ = file.read().rpartition(b"\n")
            file.truncate(len(whole + newline))
        lines = [json.loads(line) for line in whole.splitlines()]
        self.rows: list[Row] = lines[1:]
        if not lines:
            self._write(settings)
        elif changed := [name for name, value in settings.items() if lines[0].get(name) != value]:
            raise InputError(
                f"{path} holds a run with other {', '.join(changed)}. Delete it, or choose another folder."
            )

    def add(self, row: Row) -> None:
        self._write(row)
        self.rows.append(row)

    def _write(self, row: Row) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
