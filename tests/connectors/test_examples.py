import re
import runpy

import pytest

from tests.connectors.support import EXAMPLES, large


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Returns what the example prints, and the tokens that each of its answers reused."""

    def run(name):
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        print(printed)
        return printed, [int(count) for count in re.findall(r"(\d+) of \d+ prompt tokens reused", printed)]

    return run


@pytest.mark.parametrize("way", ["knowledge_base", "existing_qdrant", "any_retriever"])
@pytest.mark.parametrize("framework", ["langchain", "llama_index"])
def test_each_way_in_reuses_stored_kv(run_example, framework, way, tiny_model, monkeypatch):
    monkeypatch.setenv("RAGCACHE_MODEL", tiny_model)
    _, reused = run_example(f"{framework}_{way}")
    assert reused[-1] > 250


@large
def test_a_real_model_calls_the_tool_and_answers_from_its_chunks(run_example):
    printed, _ = run_example("agents")
    for turn in printed.split("LlamaIndex called"):
        assert "('search_handbook'," in turn
        assert "signal house" in turn.lower()
        assert int(re.search(r"(\d+) recomputed", turn)[1]) > 50
