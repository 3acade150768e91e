"""The GPU variant's commands on a CPU, in the environment that `make test-sglang` builds."""

import json
import os
import shlex
import subprocess

import httpx
import pytest

from tests.server import docker
from tests.server.support import PATIENCE, RAGCACHE, process
from tests.sglang.server import API_KEY, PYTHON, Server

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="run `make test-sglang`")


def test_the_plugins_install_and_both_commands(compose, tmp_path, tiny_model):
    (tmp_path / ".env").write_text(f"RAGCACHE_MODEL={tiny_model}\nRAGCACHE_BACKEND_API_KEY={API_KEY}\n")
    services = compose("docker-compose.yml", "docker-compose.gpu.yml", env_file=tmp_path / ".env")["services"]
    [install] = docker.instructions("Dockerfile.sglang", "RUN")
    install = docker.relocated(shlex.split(install), {"/src": docker.context(tmp_path / "src")})
    subprocess.run([PYTHON, "-m", *install, "--target", tmp_path / "site"], check=True)

    # The service's arguments come last, and so win over those with which the tests run SGLang on a CPU.
    service = services["sglang"]
    assert service["command"][:3] == ["python3", "-m", "sglang.launch_server"]
    arguments = [word for word in service["command"][3:] if not word.startswith(("--host=", "--port="))]
    local = {"RAGCACHE_KV_DIR": str(tmp_path / "kv"), "HF_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path / "site")}
    with Server(tiny_model, tmp_path, *arguments, env=service["environment"] | local) as sglang:
        check = docker.relocated(service["healthcheck"]["test"][1:], {"http://127.0.0.1:30000": sglang.url})
        assert docker.succeeds(check)
        env = os.environ | services["app"]["environment"]
        env |= {"RAGCACHE_BACKEND": sglang.url, "RAGCACHE_QDRANT": ""}
        with (
            process(RAGCACHE, "serve", "--demo", "--port=0", "--json", env=env, cwd=tmp_path) as app,
            httpx.Client(base_url=json.loads(app.stdout.readline())["url"], timeout=PATIENCE) as client,
        ):
            answer = client.post("/v1/ask", json={"question": "How much leave?", "max_tokens": 4}).json()
            figures = client.get("/v1/figures").json()
    assert answer["usage"]["reused_tokens"] > 200
    assert figures["lookups"]["memory"] == 8 and figures["bytes"]["disk"] > 0
