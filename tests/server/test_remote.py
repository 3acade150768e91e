"""`RemoteRagCache` against the `RagCache` that it reaches."""

import socket
import stat
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from datetime import date

import pytest

from ragcache import BackendError, Changes, Document, InputError, LockedError, RagCache, Section
from ragcache.remote import RemoteRagCache, door, find_owner
from ragcache_app.server import Server
from tests.connectors.support import script
from tests.knowledge.support import article, embed, paragraph
from tests.server.support import PATIENCE, Hold


@pytest.fixture(params=["folder", "url"])
def remote(request, rag, url):
    with RagCache(rag.folder if request.param == "folder" else url) as opened:
        assert isinstance(opened, RemoteRagCache)
        yield opened


def timeless(answer):
    return replace(answer, usage=replace(answer.usage, ttft_ms=0))


def test_reads_equal_the_owners(remote, rag):
    odd = Document("..\udc80", "Odd \ud800\u2028 text.", {"on": date(2025, 3, 1)}, [Section(0, {"page": 1})], "o", "f")
    assert remote.upsert_many([odd]).added == 1
    for read in (
        lambda one: (one.model, one.context_window, one.status(), one.origins()),
        lambda one: (one.documents(), one.documents(1, "..\\udc80"), one.document(odd.document_id), one.document("no")),
        lambda one: (one.search("What?", 2), one.search("What?", filter={"on": {"gte": date(2025, 1, 1)}})),
    ):
        assert read(remote) == read(rag)


def test_answers_equal_the_owners(remote, rag, monkeypatch):
    options = {"policy": "prophetkv", "ratio": 0.3, "max_tokens": 5, "prefix_cache": False, "top_k": None}
    text = f"Read:\n\n{paragraph(2)}\n\nWhat?"
    for call in (
        lambda one: one.ask("What?", 2, {"team": {"hr", "it"}}, **options),
        lambda one: one.chat([{"role": "user", "content": text}], question="What?", **options),
        lambda one: one.complete(text, temperature=1, seed=3, **options),
    ):
        assert timeless(call(remote)) == timeless(call(rag))
    stream = remote.stream_ask("What?", 2, **options)
    assert stream.sources == rag.search("What?", 2)
    assert "".join(stream) == stream.answer.text

    script(monkeypatch, rag.engine, '<tool_call>{"name": "tide", "arguments": {"at": 6}}</tool_call>')
    [call] = remote.chat([{"role": "user", "content": "When?"}], tools=[{"name": "tide"}]).tool_calls
    assert (call.name, call.arguments) == ("tide", {"at": 6})


def test_writes(remote, rag, monkeypatch):
    monkeypatch.setattr("ragcache.remote.client.BATCH_BYTES", 700)
    documents = [Document(f"{seed}.md", article(seed, seed + 1)) for seed in (10, 20, 30)]
    planned = remote.sync(documents, ["a.md"], dry_run=True)
    assert planned == rag.sync(documents, ["a.md"], dry_run=True) and rag.status().documents == 1
    steps = []
    assert remote.sync(iter(documents), "a.md", progress=lambda *step: steps.append(step)) == planned
    assert (planned.added, planned.removed, planned.computed_chunks, steps[-1]) == (3, 1, 6, (2, 2))
    assert remote.remove("10.md", "none") == 1
    assert remote.precompute([paragraph(50)]).computed_chunks == remote.forget([paragraph(50)]) == 1
    assert remote.precompute([], wait=False) == Changes()
    assert remote.follow().chunks == 4


def test_errors_keep_their_class_and_words(remote, rag):
    for call in (
        lambda one: one.stream_complete("word " * 5000),
        lambda one: one.stream_ask("What?", filter={"team": "none"}),
        lambda one: one.ask("What?", policy="best"),
        lambda one: one.search("What?", 0),
        lambda one: one.upsert(" ", "text"),
        lambda one: one.sync([Document(" ", "text")]),
    ):
        with pytest.raises(InputError) as local:
            call(rag)
        with pytest.raises(InputError) as far:
            call(remote)
        assert str(far.value) == str(local.value)


@pytest.mark.parametrize("after", [0, 1])
async def test_cancelling_stops_the_owners_generation(remote, rag, monkeypatch, after):
    hold = Hold(monkeypatch, rag, after)
    stream = await remote.astream_complete("Once upon a time")
    assert hold.reached.wait(PATIENCE)
    stream.cancel()
    assert hold.stopped.wait(PATIENCE)
    with pytest.raises(CancelledError):
        _ = stream.answer


def test_calls_wait_for_a_place_in_the_queue(rag):
    with Server(rag, queue=1), RagCache(rag.folder) as remote, ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda seed: remote.complete(paragraph(seed), max_tokens=3).text, range(3)))
    assert texts == [rag.complete(paragraph(seed), max_tokens=3).text for seed in range(3)]


def test_settings_that_differ_from_the_owners_are_refused(rag, url, tiny_model):
    RagCache(rag.folder, model=tiny_model, chunk_size=rag.settings.chunk_size, memory_budget="1MB").close()
    for settings in ({"model": "another/model"}, {"chunk_size": 999}, {"switch_model": True}):
        with pytest.raises(LockedError, match="served with another"):
            RagCache(rag.folder, **settings)
    with pytest.raises(InputError, match="this process's embedder"):
        RagCache(url, embedder=embed)


def test_a_key_is_needed_by_url_but_not_through_the_folder(rag, monkeypatch):
    with Server(rag) as server:
        url = server.listen(api_key="secret")
        with RagCache(url) as remote, pytest.raises(BackendError, match="RAGCACHE_API_KEY"):
            remote.status()
        with RagCache(url, api_key="secret") as far, RagCache(rag.folder) as near:
            assert far.status() == near.status()
        monkeypatch.setenv("RAGCACHE_API_KEY", "secret")
        with RagCache(url) as remote:
            assert remote.status().documents == 1


def test_the_socket_is_private_and_a_dead_one_is_passed_over(tmp_path, tiny_model):
    folder = tmp_path / ("deep" * 40) / "kb"
    (folder / door.DOOR).parent.mkdir(0o777, parents=True)
    with door.address(folder) as address:
        socket.create_server(address, family=socket.AF_UNIX).close()
    assert find_owner(folder, {}) is None
    with RagCache(folder, model=tiny_model) as rag:
        with Server(rag), RagCache(folder) as remote:
            assert stat.S_IMODE((folder / door.DOOR).parent.stat().st_mode) == 0o700
            assert remote.status().documents == 0
        with pytest.raises(LockedError):
            RagCache(folder)
        with RemoteRagCache(folder) as late, pytest.raises(BackendError, match="check that it runs"):
            late.status()


def test_a_server_on_loopback_is_not_reached_through_a_proxy(url, refusing_proxy):
    with RagCache(url) as remote:
        assert remote.status().documents == 1
