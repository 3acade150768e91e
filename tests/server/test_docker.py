import json
import re
import signal
import stat
import subprocess
import threading
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import pytest

from tests.knowledge.qdrant_server import API_KEY, QdrantServer
from tests.server import docker
from tests.server.support import PATIENCE, events, process
from tests.sglang.server import free_port

CPU, GPU = ["docker-compose.yml"], ["docker-compose.yml", "docker-compose.gpu.yml"]


@pytest.mark.parametrize("files", [CPU, GPU])
def test_the_configuration_is_valid_and_safe(compose, files):
    services = compose(*files)["services"]
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", ())]
    assert published == [("app", "127.0.0.1")]
    assert services["app"]["depends_on"].keys() == services.keys() - {"app"}
    for name, service in services.items():
        dockerfile = service.get("build", {}).get("dockerfile")
        [image] = docker.instructions(dockerfile, "FROM") if dockerfile else [service["image"]]
        assert re.search(r":v?\d+\.\d+\.\d+", image), name
        assert service["volumes"] and (service.get("healthcheck") or docker.instructions(dockerfile, "HEALTHCHECK"))
        assert not any(value for key, value in service["environment"].items() if key.endswith(("KEY", "TOKEN")))
    assert docker.instructions("Dockerfile", "USER") == ["ragcache"]
    assert services["qdrant"]["environment"]["QDRANT__TELEMETRY_DISABLED"] == "true"


def test_qdrants_health_check_tells_ready_from_not(compose, tmp_path):
    check = compose(*CPU)["services"]["qdrant"]["healthcheck"]["test"][1:]
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=(0.01,), daemon=True).start()
        check = docker.relocated(check, {"6333": stand_in.server_port})
        before = docker.succeeds(check)
        (tmp_path / "readyz").touch()
        after = docker.succeeds(check)
        stand_in.shutdown()
    assert (before, after, docker.succeeds(check)) == (False, True, False)


def test_the_apps_install_and_command(compose, tmp_path, tiny_model):
    env, port = docker.environment(tmp_path / "venv"), free_port()
    install = [line for line in docker.instructions("Dockerfile", "RUN") if line.startswith("pip")][-1]
    subprocess.run(f"python -m {install}", shell=True, check=True, env=env, cwd=docker.context(tmp_path / "src"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/ragcache_app/server/page/index.html"))

    places = {"0.0.0.0": "127.0.0.1", "8000": port, "/data": tmp_path}
    [start], [check] = (docker.instructions("Dockerfile", keyword) for keyword in ("CMD", "HEALTHCHECK"))
    start, check = (docker.relocated(docker.exec_form(line), places) for line in (start, check))
    assert not docker.succeeds(check, env)
    with closing(QdrantServer()) as qdrant:
        env |= compose(*CPU)["services"]["app"]["environment"] | {"RAGCACHE_MODEL": tiny_model}
        env |= {"RAGCACHE_QDRANT": qdrant.url, "RAGCACHE_QDRANT_API_KEY": API_KEY}
        with process(*start, "--json", env=env, cwd=tmp_path) as app:
            url, key = json.loads(app.stdout.readline())["url"], tmp_path / "api-key"
            assert docker.succeeds(check, env) and stat.S_IMODE(key.stat().st_mode) == 0o600
            assert httpx.get(url).status_code == 401
            with httpx.Client(base_url=url, auth=("", key.read_text().strip()), timeout=PATIENCE) as client:
                assert "<title>ragcache" in client.get("/").text
                body = {"question": "How much leave do deck crew get?", "max_tokens": 300, "stream": True}
                with client.stream("POST", "/v1/ask", json=body) as reply:
                    app.send_signal(signal.SIGTERM)
                    answer = events(reply)[-1]["answer"]
            assert app.wait(PATIENCE) == 0
    assert (answer["sources"][0]["document_id"], answer["finish_reason"]) == ("demo/crew.md", "length")
    assert answer["usage"]["reused_tokens"] > 200


def test_the_cluster_variant_shares_one_store_and_publishes_only_the_app(compose, tmp_path):
    (tmp_path / ".env").write_text("RAGCACHE_BACKEND_API_KEY=chosen\n")
    services = compose("docker-compose.yml", "docker-compose.cluster.yml", env_file=tmp_path / ".env")["services"]
    assert [name for name, service in services.items() if service.get("ports")] == ["app"]
    workers = [services[name] for name in services["router"]["depends_on"]]
    assert len({each["environment"]["RAGCACHE_SHARED_STORE"] for each in (*workers, services["app"])}) == 1
    assert all("--api-key=chosen" in each["command"] for each in (*workers, services["router"]))
    assert [each["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for each in workers] == [
        ["0"],
        ["1"],
    ]
