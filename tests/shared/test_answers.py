"""Embedded workers on one shared store: whatever the store does, the answer is right."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from ragcache.backends.embedded.decoding import Workspace
from ragcache.backends.embedded.runner import Runner
from ragcache.prompt.rag import rag_messages
from ragcache.store import bucket
from tests.server.support import PATIENCE, eventually
from tests.shared.s3 import S3, Relay
from tests.store.support import last_bit_flipped
from tests.support import logits_and_answer, passage

PASSAGES = [passage(seed, 150) for seed in range(3)]
MESSAGES = rag_messages("Which one?", PASSAGES)


@pytest.fixture
def pair(make_engine, monkeypatch):
    """A worker that has computed the passages, and one that has not."""
    monkeypatch.setattr(bucket, "PIECE_BYTES", 2**12)

    def make(url, **settings):
        first, second = (make_engine(**{"shared_store": url, "shared_timeout": PATIENCE} | settings) for _ in range(2))
        first.compute(PASSAGES)
        second.warm_up()
        return first, second

    return make


def ask(engine, **options):
    return logits_and_answer(engine, MESSAGES, PASSAGES, **{"policy": "qcfuse", "prefix_cache": False} | options)


def assert_exact(engine, note):
    logits, answer = ask(engine, ratio=1.0)
    torch.testing.assert_close(logits, ask(engine, policy="exact")[0], atol=1e-3, rtol=0)
    assert answer.usage.note.startswith(note)


@pytest.mark.parametrize("codec", ["native", "int8"])
def test_a_worker_answers_from_kv_that_only_another_computed(pair, shared, codec):
    first, second = pair(shared[0], kv_codec=codec)
    assert torch.equal(ask(second, policy="prophetkv")[0], ask(first, policy="prophetkv")[0])
    assert second.backend.figures()["lookups"]["shared"] == 3
    assert second.compute(PASSAGES) == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-5000], last_bit_flipped])
def test_a_damaged_object_is_prefilled_and_replaced(pair, shared, damage):
    first, second = pair(shared[0])
    name = f"kv/{first.key(PASSAGES[1])}"
    sound = bytes(shared[1].get(name).bytes())
    shared[1].put(name, damage(sound))
    assert_exact(second, "1 of 3")
    eventually(lambda: second.compute(PASSAGES))
    assert len(shared[1].get(name).bytes()) == len(sound)


def test_layers_are_used_while_later_ones_are_on_their_way(pair, s3, relay, monkeypatch):
    first, second = pair(s3.url())
    computing, write = threading.Event(), Workspace.write
    expected = ask(first, policy="block")[0]
    monkeypatch.setattr(Workspace, "write", lambda *given: computing.set() or write(*given))
    waited = []
    relay.limit, relay.on_limit = 0.7 * min(first.held().values()), lambda: waited.append(computing.wait(20))
    assert torch.equal(ask(second, policy="block")[0], expected)
    assert waited and all(waited)


def test_a_store_slower_than_recomputing_is_bypassed(pair, s3, relay):
    first, second = pair(s3.url(), shared_timeout=None)
    assert second.backend.store.seconds_per_token > 0
    flowing = threading.Event()
    relay.limit, relay.on_limit = 0.7 * min(first.held().values()), flowing.wait
    assert_exact(second, "3 of 3")
    assert second.backend.store._bucket.paused
    flowing.set()
    eventually(lambda: ask(second)[1].usage.note is None)


def test_a_store_killed_in_the_middle_of_a_read(pair, tmp_path, monkeypatch):
    with S3(tmp_path) as s3, closing(Relay(s3.port)) as relay:
        for name, value in (s3.env | {"AWS_ENDPOINT": relay.url}).items():
            monkeypatch.setenv(name, value)
        first, second = pair(s3.url())

        killed = threading.Event()

        def kill():
            killed.set()
            s3.__exit__()
            raise ConnectionResetError

        relay.limit, relay.on_limit = 0.7 * min(first.held().values()), kill
        assert_exact(second, "3 of 3")
        assert killed.is_set()
        assert second.compute(PASSAGES) > 400
        assert ask(second)[1].usage.note is None
        second.drop(list(second.held()))
        assert second.held() == {}


def test_concurrent_misses_compute_a_chunk_once(make_engine, monkeypatch):
    engine, encoded, encode = make_engine(), [], Runner.encode
    monkeypatch.setattr(Runner, "encode", lambda *given: encoded.extend(given[2]) or encode(*given))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(engine.compute, [PASSAGES] * 8))
    assert len(encoded) == 3


def test_all_who_open_a_collection_share_its_kv_and_nobody_else(open_rag, server, tmp_path):
    url = (tmp_path / "shared").as_uri()
    first = open_rag("a", shared_store=url, **server)
    tokens = first.upsert("notes", PASSAGES[0]).computed_tokens
    second = open_rag("b", shared_store=url, shared_timeout=PATIENCE, **server)
    assert second.ask("Which harbour?", k=20, policy="block", max_tokens=1).usage.reused_tokens == tokens > 100
    assert second.pin("notes", "absent", days=2) == 1
    assert len(list(tmp_path.glob("shared/pins/*/*/*"))) == second.status().kv.entries

    stranger = open_rag("c", shared_store=url, precompute="lazy")
    stranger.upsert("notes", PASSAGES[0])
    assert stranger.status().kv.entries == 0
    first.close()
    open_rag("a", **server).remove("notes")  # the store is remembered
    eventually(lambda: not list(tmp_path.glob("b/kv/*.safetensors")))
    assert not list(tmp_path.glob("shared/[kp]*/*/*/*"))
