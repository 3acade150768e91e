import pytest

from ragcache import Document, Section
from ragcache_app.server.editing import edited
from tests.knowledge.support import article, paragraph
from tests.server.support import events, metric


def test_a_documents_life(client, rag):
    place = {"id": "../notes//é ?#\n.md"}
    added = client.post("/v1/files", params=place, files={"file": ("n.md", article(4, 5, 6))}).json()
    assert (added["added"], added["computed_chunks"]) == (1, 3)
    assert [one["document_id"] for one in client.get("/v1/documents").json()] == [place["id"], "a.md"]

    changed = client.put("/v1/document", params=place, json={"text": article(4, 7, 6)}).json()
    assert (changed["updated"], changed["computed_chunks"]) == (1, 1)
    stored = client.get("/v1/document", params=place).json()
    assert (stored["text"], stored["metadata"]) == (article(4, 7, 6), {"format": "markdown"})
    [hit] = client.post("/v1/search", json={"question": paragraph(7), "k": 1}).json()
    assert (hit["document_id"], hit["text"]) == (place["id"], paragraph(7))

    assert client.delete("/v1/document", params=place).json() == {"removed": 1}
    assert client.delete("/v1/document", params=place).status_code == 404
    assert client.get("/v1/status").json()["kv"]["entries"] == 3


def test_one_bad_document_stores_none(client, rag):
    documents = [{"document_id": f"{number}", "text": "Short."} for number in range(200)]
    reply = client.post("/v1/documents", json={"documents": [*documents, {"document_id": " ", "text": "x"}]})
    assert (reply.status_code, rag.status().documents) == (400, 1)
    assert "tool.exe: No reader" in client.post("/v1/files", files={"file": ("tool.exe", b"MZ")}).text


def test_no_request_names_a_path(client, tmp_path):
    secret = tmp_path / "secret.md"
    secret.write_text("The safe's code is 4711.")
    replies = [
        client.get("/v1/document", params={"id": str(secret)}),
        client.get("/" + "..%2f" * 20 + str(secret)),
        client.get("/static-offline-docs/" + "..%2f" * 20 + str(secret)),
        client.post("/v1/ask", json={"question": "Code?", "chat_template": str(secret)}),
        client.post("/v1/sync", json={"paths": [str(secret)]}),
    ]
    assert [reply.status_code for reply in replies] == [404, 404, 404, 400, 400]
    client.post("/v1/files", files={"file": (str(secret), b"Other words.")}).raise_for_status()
    assert client.get("/v1/document", params={"id": str(secret)}).json()["text"] == "Other words."
    assert secret.read_text() == "The safe's code is 4711."


def test_ask_streams_sources_then_text_then_the_answer(client):
    body = {"question": "What?", "k": 2, "max_tokens": 5, "policy": "block", "prefix_cache": False}
    whole = client.post("/v1/ask", json=body).json()
    first, *pieces, last = events(client.post("/v1/ask", json=body | {"stream": True}))
    assert first["sources"] == whole["sources"] and len(whole["sources"]) == 2
    assert "".join(piece["text"] for piece in pieces) == last["answer"]["text"] == whole["text"]
    assert sum(part["tokens"] for part in whole["prompt"]) == whole["usage"]["prompt_tokens"]


def test_metrics_count_what_the_answers_say(client, rag):
    body = {"question": "What?", "k": 3, "max_tokens": 2, "policy": "prophetkv", "ratio": 0.3}
    usage = client.post("/v1/ask", json=body).json()["usage"]
    for origin in ("reused", "recomputed", "fresh"):
        assert metric(client, "ragcache_prompt_tokens_total", origin=origin) == usage[f"{origin}_tokens"] > 0
    assert metric(client, "ragcache_ttft_seconds_sum", policy="prophetkv") == pytest.approx(usage["ttft_ms"] / 1000)
    assert metric(client, "ragcache_kv_lookups_total", tier="memory") == 3
    assert metric(client, "ragcache_kv_bytes", tier="disk") == rag.status().kv.bytes
    assert 'ragcache_kv_evictions_total{tier="disk"} 0' in client.get("/metrics").text
    assert client.get("/v1/figures").json()["prompt_tokens"]["reused"] == usage["reused_tokens"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("aaaa bXXXbbb cccc", [(0, 1), (5, 2), (13, 3)]),
        ("aaaa bbbb cc", [(0, 1), (5, 2), (10, 3)]),
        ("aXaa bbbb cXcc", [(0, 1), (1, None)]),
    ],
)
def test_pages_move_with_an_edit(text, expected):
    stored = Document("d.pdf", "aaaa bbbb cccc", sections=[Section(5 * at, {"page": at + 1}) for at in range(3)])
    assert [(one.start, one.metadata.get("page")) for one in edited(stored, text).sections] == expected
