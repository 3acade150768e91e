"""Writing and finding documents, in a local folder and on a server."""

import json
from datetime import date

import pytest
from qdrant_client import models

from ragcache import Document, InputError, Section
from ragcache.knowledge.validation import MAX_TEXT_BYTES
from tests.knowledge.support import article, chat, embed, files_with, found, held, paragraph, points, spans


def test_an_answer_starts_from_the_kv_stored_at_upsert(rag):
    changes = rag.upsert("a", article(1, 2, 3), {"team": "hr"})
    assert (changes.added, changes.computed_chunks) == (1, 3)
    assert held(rag) == spans(1, 2, 3)
    answer = rag.ask(paragraph(2), k=2, policy="block", max_tokens=1)
    best = answer.sources[0]
    assert (best.document_id, best.text, best.metadata) == ("a", paragraph(2), {"team": "hr"})
    assert answer.usage.reused_tokens > changes.computed_tokens / 2


def test_an_update_computes_and_erases_only_what_changed(rag):
    rag.upsert("a", article(1, 2, 3))
    ids = {hit.text: hit.chunk_id for hit in rag.search("x")}
    changes = rag.upsert("a", article(4, 1, 3))
    assert (changes.updated, changes.computed_chunks) == (1, 1)
    assert held(rag) == spans(1, 3, 4)
    assert points(rag) == found(rag) == [("a", paragraph(seed)) for seed in (1, 3, 4)]
    assert sum(ids.get(hit.text) == hit.chunk_id for hit in rag.search("x")) == 2
    again = rag.upsert("a", article(4, 1, 3))
    assert (again.unchanged, again.computed_tokens) == (1, 0)


def test_stored_text_is_not_embedded_again(open_rag, place):
    embedded = []
    rag = open_rag(**place, embedder=lambda texts: embedded.extend(texts) or embed(texts))
    rag.upsert("a", article(1, 2), {"year": 2023})
    rag.search("x")
    embedded.clear()
    rag.upsert("a", article(1, 2), {"year": 2024})
    rag.upsert("b", article(2, 3))
    assert embedded == [paragraph(3)]
    assert len(found(rag, year=2024)) == 2
    assert found(rag, year=2023) == []


def test_a_shared_chunk_stays_until_its_last_owner_goes(rag):
    rag.upsert_many([Document("a", article(1, 2)), Document("b", article(2, 3))])
    rag.precompute([paragraph(3)])
    assert rag.remove("a", "missing") == 1
    assert held(rag) == spans(2, 3)
    rag.remove("b")
    assert held(rag) == spans(3)
    assert rag.forget([paragraph(3), paragraph(9)]) == 1
    assert held(rag) == set()


def test_text_that_moves_between_documents_keeps_its_kv(rag, monkeypatch):
    monkeypatch.setattr("ragcache.knowledge.writer._BATCH_DOCUMENTS", 1)
    rag.upsert_many([Document("a", article(1)), Document("b", article(2))])
    assert rag.upsert_many([Document("a", article(2)), Document("b", article(1))]).computed_tokens == 0


def test_the_last_of_two_documents_with_one_id_stays(rag):
    rag.upsert_many([Document("a", article(1)), Document("a", article(2))])
    assert points(rag) == [("a", paragraph(2))]
    assert held(rag) == spans(2)


def test_erased_text_is_left_in_no_file_and_no_prompt(open_rag):
    rag = open_rag()
    rag.upsert("a", article(1, 2))
    rag.upsert("b", article(3))
    rag.precompute([paragraph(4)])
    assert chat(rag, paragraph(1)).reused_tokens > 0
    assert all(files_with(rag.folder, paragraph(seed)) for seed in (1, 3, 4))
    rag.upsert("a", article(2))
    rag.remove("b")
    rag.forget([paragraph(4)])
    assert not any(files_with(rag.folder, paragraph(seed)[:40]) for seed in (1, 3, 4))
    assert len(list(rag.folder.rglob("*.safetensors"))) == 1
    assert chat(rag, paragraph(1), paragraph(3), paragraph(4)).reused_tokens == 0


def test_removing_text_that_has_no_kv_still_empties_the_prefix_cache(open_rag):
    rag = open_rag()
    rag.upsert("a", "The code is 4711.")

    def reused():
        return rag.complete("The code is 4711. " * 20, policy="exact", max_tokens=1).usage.reused_tokens

    assert (reused(), reused() > 0) == (0, True)
    rag.remove("a")
    assert reused() == 0


def test_chat_recognises_documents_written_before_and_after_its_first_call(rag):
    rag.upsert("a", article(1))
    assert chat(rag, paragraph(1)).reused_tokens > 0
    assert chat(rag, paragraph(2)).reused_tokens == 0
    rag.upsert("b", article(2))
    assert chat(rag, paragraph(2)).reused_tokens > 0


def test_filters(rag):
    rag.upsert("a", article(1), {"team": "hr", "year": 2023, "tags": ["x", "y"], "due date": date(2024, 1, 5)})
    rag.upsert("b", article(2), {"team": "it", "year": 2024.0, "draft": True, "due date": "2025-03-01"})

    def ids(filter):
        return "".join(sorted(hit.document_id for hit in rag.search("x", filter=filter)))

    assert ids({"team": "hr"}) == ids({"tags": "y"}) == ids({"draft": None}) == ids({"document_id": "a"}) == "a"
    assert ids({"year": 2024}) == ids({"draft": True}) == ids({"year": {"gt": 2023}}) == "b"
    assert ids({"due date": {"gte": "2025-01-01"}}) == "b"
    assert ids({"due date": date(2024, 1, 5)}) == "a"
    assert ids({"team": ["hr", "it"]}) == ids({"year": [2023, 2024]}) == "ab"
    assert ids({"team": "hr", "year": 2024}) == ids({"team": []}) == ""
    assert ids(models.Filter(must=[models.FieldCondition(key="metadata.team", match={"value": "it"})])) == "b"
    assert [hit.document_id for hit in rag.ask(paragraph(1), filter={"team": "it"}, max_tokens=1).sources] == ["b"]
    with pytest.raises(InputError, match="No document matches"):
        rag.ask("x", filter={"team": "legal"})
    for wrong in ({"year": {"above": 1}}, {"year": {"gt": "soon"}}, {"year": float("nan")}, {'a"': 1}, "team=hr"):
        with pytest.raises(InputError, match="filter"):
            rag.search("x", filter=wrong)


def test_documents_are_listed_in_pages_and_read_back(rag):
    rag.upsert_many(Document(name, f"# {name}\n\n{article(1)}", {"n": name}) for name in "cabd")
    page = rag.documents(limit=3)
    assert [(one.document_id, one.chunks, one.metadata) for one in page] == [(n, 1, {"n": n}) for n in "abc"]
    assert [one.document_id for one in rag.documents(after="c")] == ["d"]
    assert rag.document("b") == Document("b", f"# b\n\n{article(1)}", {"n": "b"}, [Section(0, {"heading": "b"})])
    assert rag.document("e") is None
    status = rag.status()
    assert (status.documents, status.chunks, status.kv.entries, status.kv.coverage) == (4, 4, 4, 1)


def test_metadata_cannot_overwrite_the_payload(rag):
    metadata = {"doc_id": "b", "page_content": "x", "ragcache_span": "", "metadata": 1}
    rag.upsert("a", article(1), metadata)
    (hit,) = rag.search("x")
    assert (hit.document_id, hit.text, hit.metadata) == ("a", paragraph(1), metadata)


def test_a_lone_surrogate_poisons_nothing(rag):
    rag.upsert("a\udce9", f"\ud800 {paragraph(1)}", {"k\ud800": "v\ud800"})
    rag.upsert("a\udce8", article(2))
    assert found(rag, **{"k\ud800": "v\ud800"}) == [("a\\udce9", f"\ufffd {paragraph(1)}")]
    assert rag.ask("\ud800 what?", policy="block", max_tokens=1).usage.reused_tokens > 0
    assert rag.precompute([f"\udfff {paragraph(3)}"]).computed_chunks == 1
    assert rag.remove("a\udce9") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ("", "text"),
        (7, "text"),
        ("a", b"bytes"),
        ("a", "x" * (MAX_TEXT_BYTES + 1)),
        ("a", "text", {"k": object()}),
        ("a", "text", {"k": float("inf")}),
        ("a", "text", {"k": "v" * 20_000}),
        ("a", "text", ["k"]),
        ("a", "text", {"k": json.loads("[" * 32 + "]" * 32)}),
    ],
    ids=range(9),
)
def test_a_bad_document_is_refused_and_the_stored_one_stays(open_rag, arguments):
    rag = open_rag(precompute="lazy")
    rag.upsert("a", article(1))
    with pytest.raises(InputError):
        rag.upsert(*arguments)
    assert found(rag) == [("a", paragraph(1))]


@pytest.mark.parametrize("arguments", [("",), (None,), ("x", 0), ("x", 10**9), ("x", 1.5)])
def test_a_bad_search_is_refused(open_rag, arguments):
    with pytest.raises(InputError):
        open_rag().search(*arguments)
