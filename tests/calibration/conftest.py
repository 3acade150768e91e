import json

import pytest
from typer.testing import CliRunner

from ragcache_app.cli import app
from tests.support import WORDS, passage


@pytest.fixture
def question_file(tmp_path):
    path = tmp_path / "harbour.jsonl"
    with path.open("w") as file:
        for number in range(24):
            passages = [{"text": passage(4 * number + at, 60), "supporting": at == 2} for at in range(4)]
            print(
                json.dumps({"question": f"Which {WORDS[number]}?", "answers": ["x"], "passages": passages}), file=file
            )
    return path


@pytest.fixture
def ragcache(tmp_path, tiny_model, monkeypatch):
    """Runs a command on the tiny model, and returns its result."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        options = {"env": {"RAGCACHE_DTYPE": "float32"}, "catch_exceptions": False}
        return CliRunner().invoke(app, [*map(str, arguments), "--model", tiny_model], **options)

    return invoke
