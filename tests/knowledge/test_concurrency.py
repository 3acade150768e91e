"""Readers during writes, and two processes' worth of writers on one collection."""

import threading
from concurrent.futures import ThreadPoolExecutor

from qdrant_client import QdrantClient

from ragcache import Document
from tests.knowledge.support import article, embed, found, held, paragraph, points, spans

OLD, NEW = (1, 2, 3), (3, 4, 5, 6)
VERSIONS = [[("a", paragraph(seed)) for seed in seeds] for seeds in (OLD, NEW)]


def interleave(monkeypatch, calls, action):
    """Runs `action` before and after each of Qdrant's `calls` that this thread makes, but not inside itself."""
    thread, busy = threading.current_thread(), []

    def act():
        if threading.current_thread() is thread and not busy:
            busy.append(True)
            action()
            busy.clear()

    def wrap(call):
        def wrapped(*arguments, **keywords):
            act()
            result = call(*arguments, **keywords)
            act()
            return result

        return wrapped

    for name in calls:
        monkeypatch.setattr(QdrantClient, name, wrap(getattr(QdrantClient, name)))


def test_a_search_at_any_step_of_an_update_sees_one_whole_version(rag, monkeypatch):
    monkeypatch.setattr("ragcache.knowledge.writer._POINTS_PER_REQUEST", 1)
    rag.upsert("a", article(*OLD))
    seen = []

    def search():
        seen.append(VERSIONS.index(found(rag)))
        assert len(rag.search(paragraph(1), k=3)) == len(rag.search(paragraph(4), k=3)) == 3

    interleave(monkeypatch, ["upsert", "delete"], search)
    rag.upsert("a", article(*NEW))
    assert seen == [0] * 7 + [1] * 5


def test_an_update_in_the_middle_of_a_search_is_seen_whole(open_rag, server, monkeypatch):
    writer = open_rag("writer", **server, precompute="lazy")
    writer.upsert("a", article(*OLD))
    reader = open_rag("reader", **server)
    updates = [None, NEW, None, OLD, None, NEW]
    interleave(
        monkeypatch, ["query_points"], lambda: updates and (s := updates.pop(0)) and writer.upsert("a", article(*s))
    )
    assert found(reader) == VERSIONS[1]
    assert not updates


def test_of_two_racing_writers_one_wins_whole(open_rag, server, monkeypatch):
    rival = open_rag("rival", **server, precompute="lazy")
    rival.upsert("a", article(*OLD))
    rag = open_rag(**server)
    for race, left in [(lambda: rival.upsert("a", article(*NEW)), VERSIONS[1]), (lambda: rival.remove("a"), [])]:
        races = [race]
        with monkeypatch.context() as patches:
            interleave(patches, ["upsert"], lambda races=races: races and races.pop()())
            rag.upsert("a", article(1, 3, 7))
        assert points(rag) == found(rag) == left
        assert held(rag) <= spans(3)


def test_a_process_follows_what_another_wrote(open_rag, server):
    one = open_rag("one", **server)
    one.upsert("a", article(1, 2))
    two = open_rag("two", **server)
    assert two.follow().computed_chunks == 2
    one.upsert("a", article(2, 3))
    assert two.follow().dropped == 1
    assert held(two) == spans(2, 3)
    assert one._base.folder.manifest.tenant == two._base.folder.manifest.tenant


def test_answers_go_on_while_an_ingest_is_embedding(open_rag):
    embedding, go_on = threading.Event(), threading.Event()

    def slow(texts):
        if paragraph(9) in texts:
            embedding.set()
            assert go_on.wait(60)
        return embed(texts)

    rag = open_rag(embedder=slow)
    rag.upsert("a", article(1))
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(rag.upsert, "b", article(9))
        assert embedding.wait(60)
        assert [hit.document_id for hit in rag.ask("x", max_tokens=1).sources] == ["a"]
        assert rag.status().documents == 1
        go_on.set()
        assert writing.result().added == 1


def test_many_threads_read_and_write(open_rag):
    rag = open_rag()
    rag.upsert("a", article(*OLD))

    def update():
        for turn in range(1, 12):
            rag.upsert("a", article(*(NEW if turn % 2 else OLD)))

    def ingest():
        rag.upsert_many(Document(f"b{seed}", article(seed, 1)) for seed in range(10, 40))
        rag.remove(*(f"b{seed}" for seed in range(11, 40)))

    def read():
        while True:
            sources = rag.ask("x", filter={"document_id": "a"}, policy="block", max_tokens=1).sources
            assert sorted((hit.document_id, hit.text) for hit in sources) in VERSIONS
            if all(writer.done() for writer in writers):
                return

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(update), pool.submit(ingest)]
        for job in [*writers, pool.submit(read), pool.submit(read)]:
            job.result()
    rag.close()
    assert held(open_rag()) == spans(*NEW, 1, 10)
