"""When KV is computed, and when it goes."""

import threading
import time

import pytest

from ragcache import Document, InputError
from tests.knowledge.support import article, chat, finish_background, held, paragraph, spans


@pytest.fixture
def three_chunks(open_rag):
    """A disk budget."""
    with open_rag("measure") as rag:
        return rag.upsert("a", article(1, 2, 3)).computed_bytes


def test_the_default_computes_what_fits_and_evicts_nothing(open_rag, three_chunks):
    rag = open_rag(disk_budget=three_chunks)
    rag.upsert("a", article(1))
    planned = rag.sync([Document("b", article(*range(2, 9)))], dry_run=True)
    assert (rag.status().documents, held(rag)) == (1, spans(1))
    changes = rag.upsert("b", article(*range(2, 9)))
    assert planned == changes
    assert (changes.computed_chunks, changes.cold_chunks) == (2, 5)
    assert spans(1) < held(rag)
    status = rag.status().kv
    assert status.coverage == 3 / 8
    assert 0.7 * three_chunks < status.bytes <= three_chunks


def test_a_sync_that_filled_the_budget_leaves_nothing_for_the_next(open_rag, three_chunks):
    rag = open_rag(disk_budget=4 * three_chunks)
    texts = [paragraph(seed)[: 40 + seed * 37 % 100] for seed in range(60)]
    assert rag.sync(Document(text, text) for text in texts).cold_chunks > 0
    assert rag.sync().computed_tokens == 0


def test_all_computes_past_the_budget_once(open_rag, three_chunks):
    rag = open_rag(disk_budget=three_chunks, memory_budget=0, precompute="all")
    assert rag.upsert("a", article(*range(1, 9))).computed_chunks == 8
    again = rag.sync()
    assert (again.computed_chunks, again.cold_chunks) == (0, 5)
    assert (rag.follow().computed_chunks, rag.follow().computed_chunks) == (5, 0)


def test_lazy_computes_what_a_prompt_lacked(open_rag):
    with open_rag(precompute="lazy") as rag:
        assert rag.upsert("a", article(1, 2)).computed_tokens == 0
        assert rag.ask(paragraph(1), k=1, policy="block", max_tokens=1).usage.reused_tokens == 0
    rag = open_rag(precompute="lazy")
    assert held(rag) == spans(1)
    assert chat(rag, paragraph(1)).reused_tokens > 0


def test_lost_kv_is_rebuilt_in_the_background(open_rag):
    with open_rag() as rag:
        rag.upsert("a", article(1))
    (entry,) = rag.folder.rglob("*.safetensors")
    entry.write_bytes(entry.read_bytes()[:100])
    rag = open_rag()
    assert chat(rag, paragraph(1)).reused_tokens == 0
    finish_background(rag)
    assert chat(rag, paragraph(1)).reused_tokens > 0


@pytest.mark.parametrize("loose", [False, True])
def test_kv_that_lands_after_its_owner_has_gone_is_dropped(rag, monkeypatch, loose):
    compute = rag.engine.compute

    def erase_first(texts, progress):
        assert rag.forget([paragraph(1)]) if loose else rag.remove("a")
        assert compute(texts, progress) > 0
        return 0

    monkeypatch.setattr(rag.engine, "compute", erase_first)
    rag.precompute([paragraph(1)]) if loose else rag.upsert("a", article(1))
    assert held(rag) == set()


def test_precompute_without_waiting_returns_while_the_work_is_blocked(open_rag, monkeypatch):
    rag = open_rag()
    rag.upsert("a", article(1))
    compute, entered, go_on = rag.engine.compute, threading.Event(), threading.Event()
    monkeypatch.setattr(rag.engine, "compute", lambda *given: entered.set() or (go_on.wait(60) and compute(*given)))
    rag.precompute([paragraph(1), paragraph(2)], wait=False)
    assert entered.wait(60)
    rag.precompute([paragraph(3), paragraph(4)], wait=False)
    rag.forget([paragraph(3)])
    assert held(rag) == spans(1)
    go_on.set()
    rag.close()

    rag = open_rag()
    assert held(rag) == spans(1, 2, 4)
    rag.remove("a")
    assert held(rag) == spans(2, 4)


def test_loose_spans_expire_unless_a_prompt_uses_them(open_rag, monkeypatch):
    now = time.time()
    with open_rag(loose_ttl=1000) as rag:
        rag.precompute([paragraph(1), paragraph(2), "too short"])
        monkeypatch.setattr(time, "time", lambda: now + 800)
        chat(rag, paragraph(1))
    monkeypatch.setattr(time, "time", lambda: now + 1500)
    rag = open_rag(loose_ttl=1000)
    assert (held(rag), rag.status().loose_spans) == (spans(1), 1)


def test_one_string_is_not_taken_for_a_list_of_texts(open_rag):
    with pytest.raises(InputError, match="list of texts"):
        open_rag().precompute(paragraph(1))
