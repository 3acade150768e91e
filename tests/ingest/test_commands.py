"""The document commands, through the program's entry point."""

import json
import subprocess
import sys
from functools import cache

import pytest
import sentence_transformers
from qdrant_client import QdrantClient, models

from ragcache import RagCache
from ragcache_app import cli
from tests.ingest.files import pdf, write
from tests.knowledge.support import paragraph
from tests.support import SMALL_MODEL

_embedder = cache(sentence_transformers.SentenceTransformer)


@pytest.fixture
def run(open_rag, tmp_path, tiny_model, monkeypatch, capsys):
    """Returns the exit status, the output (parsed, given --json) and the lines of standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAGCACHE_MODEL", tiny_model)
    monkeypatch.setenv("RAGCACHE_CHUNK_SIZE", "200")
    monkeypatch.setattr(sentence_transformers, "SentenceTransformer", _embedder)

    def run_(*arguments):
        monkeypatch.setattr(sys, "argv", ["ragcache", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            cli.run()
        out, err = capsys.readouterr()
        return caught.value.code, json.loads(out) if out and "--json" in arguments else out, err.splitlines()

    return run_


def test_ingest_search_status_remove(run, docs):
    write(docs, {"leave.pdf": pdf("Staff get twenty-five days of paid holiday."), "scan.pdf": pdf(None)})
    code, report, errors = run("ingest", docs, "--metadata", "year=2024", "--json")
    assert (code, report["documents"]) == (1, {"added": 3, "updated": 0, "unchanged": 0, "removed": 0, "failed": 1})
    assert report["computed_tokens"] > 0
    assert f"{docs}/scan.pdf: {report['errors'][0]['reason']}" in errors

    assert "docs/leave.pdf, page 1" in run("search", "How much vacation?", "-k", 1)[1]
    (hit,) = run("search", "vacation", "--filter", "format=text", "--filter", "year=2024", "--json")[1]
    assert (hit["document_id"], hit["text"]) == ("docs/sub/b.txt", paragraph(3))

    status = run("status", "--json")[1]
    assert (status["documents"], status["chunks"], status["kv"]["entries"], status["kv"]["coverage"]) == (3, 4, 4, 1)
    assert run("remove", "docs/a.md", "docs/su", "--json")[:2] == (1, {"removed": 1, "unknown": ["docs/su"]})
    assert run("remove", "docs/sub/")[:2] == (0, "Documents: 1 removed.\n")
    assert run("status", "--list")[1].split() == ["1", "chunks", "docs/leave.pdf"]
    assert run("status", "--json")[1]["kv"]["entries"] == 1


def test_a_dry_run_and_status_create_nothing(run, docs, tmp_path):
    code, out, _ = run("ingest", docs, "--dry-run")
    assert code == 0
    assert "add    docs/a.md" in out
    assert "KV to compute: 3 chunks" in out
    assert run("status", "--json")[1]["documents"] == 0
    assert not (tmp_path / "kb").exists()


@pytest.mark.parametrize("command", [["status"], ["search", "anything"]])
def test_a_folder_that_is_out_of_reach_is_not_called_empty(run, tmp_path, command):
    (tmp_path / "kb").symlink_to("kb")
    code, _, (line,) = run(*command)
    assert code and "cannot be used" in line


def test_wrong_use_is_one_line_and_loses_nothing(run, docs):
    def refused(*arguments):
        code, out, (line,) = run(*arguments)
        assert (code, out) == (2, "")
        return line

    assert "ragcache ingest" in refused("search", "anything")
    run("ingest", docs)
    assert "--switch-model" in refused("ingest", docs, "--model", SMALL_MODEL)
    with RagCache("kb"):
        for command in (["ingest", docs], ["remove", "docs/a.md"], ["status"]):
            assert "open elsewhere" in refused(*command)
    report = run("ingest", docs, "--json")[1]
    assert (report["documents"]["unchanged"], report["computed_tokens"]) == (2, 0)


def test_follow_once(run, tmp_path):
    client = QdrantClient(path=tmp_path / "theirs")
    client.create_collection("docs", models.VectorParams(size=1, distance="Dot"))
    client.upsert("docs", [models.PointStruct(id=1, vector=[1], payload={"page_content": paragraph(1)})])
    client.close()
    assert run("follow", "--qdrant", "theirs", "--collection", "docs", "--once", "--json")[1]["computed_chunks"] == 1
    assert run("follow", "--once", "--json")[1]["computed_chunks"] == 0
    assert run("status", "--json")[1]["kv"]["coverage"] == 1


def test_search_loads_no_language_model(run, docs, monkeypatch):
    run("ingest", docs)
    monkeypatch.setattr("ragcache.checkpoint.Checkpoint", lambda name: pytest.fail(f"loaded {name}"))
    assert len(run("search", "anything", "--json")[1]) == 3


def test_status_imports_nothing_slow(run, docs):
    run("ingest", docs)
    command = [sys.executable, "-X", "importtime", "-c", "from ragcache_app.cli import main; main()", "status"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "2, in 3 chunks" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"typer", "torch", "transformers", "numpy", "qdrant_client"} == {"typer"}
