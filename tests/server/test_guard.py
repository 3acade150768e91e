import re

import httpx
import pytest

from ragcache import InputError
from ragcache_app.server import Server, bind
from ragcache_app.server.guard import Guard

KEY = "a key for tests, ünicode too"


def test_with_a_key_only_health_answers_without_it(rag):
    with Server(rag) as server, httpx.Client(base_url=server.listen(api_key=KEY)) as client:
        bearer = {"Authorization": f"Bearer {KEY}".encode()}
        described = client.get("/openapi.json", headers=bearer).json()["paths"]
        routes = [(method, path) for path, methods in described.items() for method in methods if path != "/health"]
        files = ["/", "/main.js", "/docs", "/openapi.json", "/static-offline-docs/swagger-ui.css"]
        routes += [("GET", path) for path in (*files, "/health/", "/health/..%2fmetrics", "/nothing")]
        assert len(routes) > 30
        for wrong in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}, {"Authorization": "Basic !"}):
            assert {client.request(*route, headers=wrong).status_code for route in routes} == {401}
        assert client.get("/health").json() == {"status": "ok"}
        assert {client.get(path, auth=("anyone", KEY)).status_code for path in files} == {200}
        assert client.get("/v1/status", auth=(KEY, "")).status_code == 401


def test_on_loopback_foreign_hosts_and_origins_are_refused(client, url):
    def status(**headers):
        return client.post("/v1/search", json={"question": "x"}, headers=headers).status_code

    foreign = ("evil.example", "127.0.0.1.evil.example", "localhost.evil.example", "evil@localhost", "[", "")
    assert {status(host=host) for host in foreign} == {403}
    assert {status(host=host) for host in ("localhost:1", "LOCALHOST", "[::1]:8000", "127.0.0.1")} == {200}
    assert {status(origin=origin) for origin in ("http://evil.example", "null", "http://127.0.0.1:1")} == {403}
    assert status(origin=url) == 200


async def test_elsewhere_any_host_passes_but_no_other_sites_page():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    transport = httpx.ASGITransport(Guard(app, KEY, loopback=False))
    async with httpx.AsyncClient(transport=transport, base_url="http://rag.example", auth=("", KEY)) as client:
        assert (await client.post("/", headers={"Origin": "https://rag.example"})).status_code == 204
        assert (await client.post("/", headers={"Origin": "https://evil.example"})).status_code == 403
        assert (await client.post("/", auth=("", "wrong"))).status_code == 401


def test_another_address_needs_a_key(monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *address, **options: pytest.fail("it tried to listen"))
    for key in (None, ""):
        with pytest.raises(InputError, match="RAGCACHE_API_KEY"):
            bind("0.0.0.0", 0, key)


def test_a_port_in_use_is_named():
    with bind() as first, pytest.raises(InputError, match=re.escape("another --host or --port")):
        bind(port=first.getsockname()[1])
