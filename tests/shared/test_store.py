import time
from contextlib import closing

import pytest

from ragcache import InputError
from ragcache.store.bucket import Bucket
from ragcache.store.format import serialise
from ragcache.store.keys import digest
from ragcache.store.tiers import StoreSettings, open_store
from tests.server.support import eventually
from tests.shared.s3 import KEY_ID, SECRET
from tests.store.support import TENANT, assert_equal, entry, key

FILE_BYTES = len(serialise(key(0), entry(0)))


@pytest.fixture
def worker(tmp_path, shared):
    def open_worker(name, entries=100):
        settings = StoreSettings(2**30, 2**30, "native", shared[0], int(entries * FILE_BYTES), shared_timeout=60)
        return closing(open_store(tmp_path / name, settings))

    return open_worker


def fill(store, numbers):
    for number in numbers:
        store.put(key(number), entry(number))
        store.sync()


def stored(shared):
    names = {meta["path"] for meta in shared[1].list("kv").collect()}
    return [number for number in range(100) if f"kv/{key(number)}" in names]


def fetch(store, number):
    assert_equal(store.load([key(number)])[key(number)], entry(number))
    eventually(lambda: store.disk.path(key(number)))


def test_one_worker_uses_what_another_stored_and_keeps_a_copy(worker):
    with worker("a") as first, worker("b") as second:
        first.put(key(0), entry(0))
        eventually(lambda: not second.lacking([key(0)]))
        assert second.held(TENANT) == {key(0).span: FILE_BYTES}
        fetch(second, 0)
        assert second.load([key(0), key(0, digest("other"))]).keys() == {key(0)}
        assert second.figures()["lookups"] == {"memory": 1, "disk": 0, "shared": 1, "miss": 1}


def test_erasure_reaches_a_running_worker_and_one_that_was_down(worker, shared, tmp_path):
    with worker("a") as first, worker("b") as running:
        fill(first, [0, 1])
        with worker("c") as stopping:
            for other, number in ((running, 0), (stopping, 0), (stopping, 1)):
                fetch(other, number)
        first.drop(TENANT, [key(0).span])
        assert stored(shared) == [1]
        eventually(lambda: key(0) not in running and running.epoch(TENANT))
        with worker("c") as restarted:
            assert (key(0) in restarted, key(1) in restarted) == (False, True)
        fill(first, [0])
    assert stored(shared) == [0, 1]
    assert len(list(tmp_path.glob("[bc]/*.safetensors"))) == 1


def test_an_upload_that_lands_after_the_erasure_is_taken_back(worker, shared, monkeypatch):
    put = Bucket.put
    with worker("a") as slow, worker("b") as eraser:

        def late_put(bucket, path, data):
            if path.startswith("kv/"):
                eraser.drop(TENANT, [key(0).span])
            put(bucket, path, data)

        monkeypatch.setattr(Bucket, "put", late_put)
        fill(slow, [0])
        assert (stored(shared), key(0) in slow) == ([], False)


def test_an_erasure_made_while_the_store_was_away_is_delivered_after_a_restart(worker, shared, monkeypatch):
    def fail(*arguments):
        raise OSError("away")

    with monkeypatch.context() as away, worker("a") as first:
        fill(first, [0])
        away.setattr(Bucket, "pieces", fail)
        first.drop(TENANT, [key(0).span])
        assert (stored(shared), key(0) in first) == ([0], False)
    with worker("a"):
        assert stored(shared) == []


def test_two_workers_that_take_one_tombstone_number_lose_neither(shared):
    first, second = Bucket(shared[0]), Bucket(shared[0])
    assert (first.create("erased/1", b"first"), second.create("erased/1", b"second")) == (True, False)
    assert second.get("erased/1") == b"first"


def test_a_store_on_loopback_is_not_reached_through_a_proxy(s3, request):
    bucket = Bucket(s3.url())
    request.getfixturevalue("refusing_proxy")
    bucket.put("entry", b"KV")
    assert bucket.get("entry") == b"KV"


def test_a_damaged_tombstone_erases_every_local_copy(worker, shared):
    with worker("a") as store:
        fill(store, [0])
        shared[1].put("erased/000000000001", b'{"tenant": "')
        store.sync()
        assert (key(0) in store, stored(shared)) == (False, [0])


def test_the_budget_holds_across_restarts_and_spares_the_used_and_the_pinned(worker, shared):
    with worker("a", entries=4.5) as first:
        fill(first, range(4))
        first.pin(TENANT, [key(1).span], time.time() + 1000)
        first.pin(TENANT, [key(2).span], time.time() - 2)
    with worker("b") as reader:
        for number in (0, 0, 0, 3):
            fetch(reader, number)
    with worker("c", entries=4.5) as later:
        fill(later, [4])
        assert later.room() < FILE_BYTES
    assert stored(shared) == [0, 1, 3, 4]


def test_a_refusal_is_logged_without_credentials(s3, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{SECRET}")
    with closing(open_store(tmp_path, StoreSettings(2**20, 2**20, shared_store=s3.url()))) as store:
        fill(store, [0])
        assert store.load([key(0), key(1)]).keys() == {key(0)}
    assert "bypassed" in caplog.text
    assert KEY_ID not in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize("url", ["s3://id:secret@bucket", "s3://bucket?sig=secret", "bucket/kv", "file://relative"])
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError) as refusal:
        Bucket(url)
    assert "secret" not in str(refusal.value)


def test_an_erasure_waits_for_a_share_that_is_not_mounted(tmp_path):
    share = tmp_path / "mount/kv"
    settings = StoreSettings(2**30, 2**30, "native", share.as_uri())
    with closing(open_store(tmp_path / "worker", settings)) as store:
        fill(store, [0])
    share.rename(tmp_path / "away")
    with closing(open_store(tmp_path / "worker", settings)) as store:
        store.drop(TENANT, [key(0).span])
    assert not share.exists()
    (tmp_path / "away").rename(share)
    assert (share / f"kv/{key(0)}").exists()
    open_store(tmp_path / "worker", settings).close()
    assert not (share / f"kv/{key(0)}").exists()
