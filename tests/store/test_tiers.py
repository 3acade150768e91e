import pickle
import sqlite3
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from ragcache.store import disk
from ragcache.store.format import serialise
from ragcache.store.keys import digest
from ragcache.store.tiers import Store, StoreSettings
from tests.store.support import TENANT, assert_equal, entry, key, last_bit_flipped

FILE_BYTES, MEMORY_BYTES = len(serialise(key(0), entry(0))), entry(0).nbytes


@pytest.fixture
def store(tmp_path):
    def open_store(memory=10, disk=10):
        """Budgets are in entries."""
        return closing(Store(tmp_path / "kv", StoreSettings(memory * MEMORY_BYTES, disk * FILE_BYTES)))

    return open_store


def fill(store, count):
    for number in range(count):
        store.put(key(number), entry(number))


def test_entries_outlast_a_restart_and_return_to_memory(store):
    with store() as first:
        fill(first, 3)
    with store() as second:
        loaded = second.load([key(2), key(0), key(7)])
        assert loaded.keys() == {key(2), key(0)}
        assert_equal(loaded[key(2)], entry(2))
        second.settle()
        assert second.open([key(2)])[key(2)].resident
        assert second.figures()["lookups"] == {"memory": 1, "disk": 2, "miss": 1}


def test_budgets_hold_and_what_is_used_stays(store, tmp_path):
    with store(memory=2, disk=4) as tiers:
        for number in range(12):
            tiers.put(key(number), entry(number))
            tiers.load([key(0)])
            tiers.settle()
        assert tiers.figures()["bytes"] == {"memory": 2 * MEMORY_BYTES, "disk": 4 * FILE_BYTES}
        assert [number for number in range(12) if key(number) in tiers] == [0, 9, 10, 11]
    assert len(list(tmp_path.glob("kv/*.safetensors"))) == 4


def test_the_often_used_outlast_a_scan_and_a_restart(store):
    with store(memory=3, disk=3) as tiers:
        fill(tiers, 1)
        tiers.load([key(0)])
        tiers.settle()
        for number in range(1, 9):
            tiers.put(key(number), entry(number))
        assert tiers.in_memory(key(0))
    with store(disk=2) as tiers:
        tiers.put(key(9), entry(9))
        assert tiers.held(TENANT).keys() == {key(0).span, key(9).span}


def test_a_pin_holds_until_its_time_and_the_budget_holds_too(store):
    with store(memory=0, disk=2) as tiers:
        fill(tiers, 2)
        tiers.pin(TENANT, [key(0).span, key(1).span], time.time() + 1000)
        tiers.put(key(2), entry(2))
        assert tiers.lacking([key(0), key(1), key(2)]) == [key(2)]
        tiers.pin(TENANT, [key(1).span], time.time() - 1)
        tiers.put(key(2), entry(2))
        assert tiers.lacking([key(0), key(1), key(2)]) == [key(1)]


def test_an_entry_larger_than_the_budgets_evicts_nothing(store):
    with store(memory=2, disk=2) as tiers:
        fill(tiers, 2)
        tiers.put(key(9), entry(9, tokens=100))
        assert [key(number) in tiers for number in (0, 1, 9)] == [True, True, False]


def test_erasure_reaches_both_tiers_and_one_tenant(store, tmp_path):
    with store() as tiers:
        fill(tiers, 2)
        tiers.put(key(0, digest("other")), entry(0))
        tiers.drop(TENANT, [key(0).span])
        assert tiers.held(TENANT) == {key(1).span: FILE_BYTES}
        assert tiers.load([key(0), key(0, digest("other"))]).keys() == {key(0, digest("other"))}
    assert len(list(tmp_path.glob("kv/*.safetensors"))) == 2


def test_a_damaged_entry_is_a_miss_and_is_discarded(store):
    with store(memory=0) as tiers:
        fill(tiers, 2)
        path = tiers.disk.path(key(0))
        path.write_bytes(last_bit_flipped(path.read_bytes()))
        assert tiers.load([key(0), key(1)]).keys() == {key(1)}
        tiers.settle()
        assert key(0) not in tiers


def test_what_a_killed_writer_left_is_swept(store, tmp_path):
    with store() as tiers:
        fill(tiers, 2)
        tiers.disk.path(key(0)).rename(tmp_path / f"kv/{str(key(5)).replace('/', '-')}.safetensors")
        (tmp_path / "kv/model.safetensors").write_text("not ours")
    with store() as tiers:
        assert tiers.held(TENANT) == {key(1).span: FILE_BYTES}
        assert tiers.figures()["bytes"]["disk"] == FILE_BYTES
    assert len(list(tmp_path.glob("kv/*-*.safetensors"))) == 1
    assert (tmp_path / "kv/model.safetensors").exists()


def test_a_full_disk_leaves_the_entry_in_memory(store, monkeypatch, caplog):
    monkeypatch.setattr(disk, "RESERVE", 2**62)
    with store() as tiers:
        fill(tiers, 1)
        assert (tiers.disk.room(), tiers.disk.nbytes) == (0, 0)
        assert_equal(tiers.load([key(0)])[key(0)], entry(0))
    assert "nearly full" in caplog.text


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_the_folder_is_private_and_a_pickle_in_its_index_is_never_run(store, tmp_path):
    with store() as tiers:
        fill(tiers, 1)
    assert stat.S_IMODE((tmp_path / "kv").stat().st_mode) == 0o700
    with closing(sqlite3.connect(tmp_path / "kv/cache.db")) as index, index:
        index.execute("UPDATE Cache SET mode = 4, filename = NULL, value = ?", (pickle.dumps(Trap(tmp_path / "ran")),))
    with store() as tiers:
        assert_equal(tiers.load([key(0)])[key(0)], entry(0))
    assert not (tmp_path / "ran").exists()


def test_used_entries_reach_the_device_tier_and_erasure_does_too(store):
    with store() as tiers:
        tiers.attach(torch.device("cpu"), 2 * MEMORY_BYTES)
        fill(tiers, 3)
        tiers.load([key(0), key(1), key(2)])
        tiers.settle()
        assert_equal(tiers.load([key(2)])[key(2)], entry(2))
        figures = tiers.figures()
        assert (figures["lookups"]["device"], figures["evictions"]["device"]) == (1, 1)
        tiers.drop(TENANT, [key(2).span])
        assert (tiers.figures()["bytes"]["device"], key(2) in tiers) == (MEMORY_BYTES, False)


def test_a_damaged_index_costs_only_the_stored_kv(store, tmp_path):
    with store() as first:
        fill(first, 2)
    (tmp_path / "kv/cache.db").write_bytes(b"not a database" * 100)
    with store() as second:
        assert second.lacking([key(0), key(1)]) == [key(0), key(1)]
        assert not list(tmp_path.glob("kv/*.safetensors"))
        fill(second, 1)
        assert second.disk.path(key(0))


def test_an_erasure_fails_when_the_index_cannot_be_written(store):
    with store() as opened:
        fill(opened, 1)
        opened.disk._cache._sql("PRAGMA query_only = ON")
        with pytest.raises(OSError, match="cannot be written"):
            opened.drop(TENANT, [key(0).span])
