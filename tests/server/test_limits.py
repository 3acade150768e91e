"""The queue, body sizes, disconnects and shutdown."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from ragcache_app.server import Server, limits
from tests.server.support import PATIENCE, Hold, eventually, metric

BODY = {"prompt": "Once upon a time", "max_tokens": 5}


@contextmanager
def raw_request(url, path, body=b"", length=None):
    address = httpx.URL(url)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection((address.host, address.port), PATIENCE) as connection:
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
        yield connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/complete"])
def test_a_disconnect_stops_running_and_waiting_generations(client, url, rag, monkeypatch, path, stream):
    hold, body = Hold(monkeypatch, rag), json.dumps(BODY | {"stream": stream}).encode()
    with raw_request(url, path, body):
        assert hold.reached.wait(PATIENCE)
        with raw_request(url, path, body):
            eventually(lambda: metric(client, "ragcache_queue_requests") == 2)
        eventually(lambda: metric(client, "ragcache_queue_requests") == 1)
    assert hold.stopped.wait(PATIENCE)
    eventually(lambda: metric(client, "ragcache_queue_requests") == 0)
    assert (hold.calls, metric(client, "ragcache_answers_total", end="cancelled")) == (1, 2)


def test_a_full_queue_refuses_and_recovers(rag, monkeypatch):
    hold = Hold(monkeypatch, rag)
    with Server(rag, queue=2) as server, httpx.Client(base_url=server.listen(), timeout=PATIENCE) as client:
        with ThreadPoolExecutor() as pool:
            admitted = [pool.submit(client.post, "/v1/completions", json=BODY) for _ in range(2)]
            eventually(lambda: metric(client, "ragcache_queue_requests") == 2)
            refused = client.post("/v1/completions", json=BODY)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert client.get("/health").is_success
            hold.release.set()
        assert [reply.result().status_code for reply in admitted] == [200, 200]
        eventually(lambda: metric(client, "ragcache_queue_requests") == 0)
        assert client.post("/v1/completions", json=BODY).is_success
        assert metric(client, "ragcache_queue_refusals_total") == 1


def test_large_bodies_are_refused_unread(url, client):
    sizes = {"completions": limits.MAX_PROMPT_BODY, "sync": limits.MAX_DOCUMENTS_BODY, "files": limits.MAX_UPLOAD_BODY}
    for path, limit in sizes.items():
        with raw_request(url, f"/v1/{path}", length=limit + 1) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
    unannounced = (b" " * 2**20 for _ in range(9))
    assert client.post("/v1/ask", content=unannounced, headers={"Content-Type": "application/json"}).status_code == 413
    padded = b" " * limits.MAX_PROMPT_BODY + b"{}"
    assert client.post("/v1/sync", content=padded, headers={"Content-Type": "application/json"}).is_success


@pytest.mark.parametrize("depth", [300, 900, 100_000])
def test_deep_nesting_is_bad_input(client, depth):
    nested = '{"a":' * depth + "1" + "}" * depth
    bodies = {
        "chat/completions": f'{{"max_tokens": 1, "messages": [{{"role": "user", "content": "x", "y": {nested}}}]}}',
        "documents": f'{{"documents": [{{"document_id": "d", "text": "x", "metadata": {nested}}}]}}',
    }
    for path, body in bodies.items():
        assert client.post(f"/v1/{path}", content=body, headers={"Content-Type": "application/json"}).status_code < 500
    assert client.get("/v1/documents").is_success


def test_shutdown_finishes_what_is_running(rag, monkeypatch):
    expected, hold = rag.complete(BODY["prompt"], max_tokens=5).text, Hold(monkeypatch, rag)
    with ThreadPoolExecutor() as pool, ExitStack() as serving:
        url = serving.enter_context(Server(rag)).listen()
        running = pool.submit(httpx.post, f"{url}/v1/completions", json=BODY, timeout=PATIENCE)
        assert hold.reached.wait(PATIENCE)
        closing = pool.submit(serving.pop_all().close)

        def refuses():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", httpx.URL(url).port))

        eventually(refuses)
        assert not closing.done()
        hold.release.set()
        assert running.result().json()["choices"][0]["text"] == expected
