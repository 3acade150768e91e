import json
import subprocess

import httpx
import pytest

from ragcache import RagCache
from ragcache_app.server import Server
from tests.connectors.support import TOOL_TEMPLATE
from tests.knowledge.support import CHUNK_SIZE, article, embed
from tests.server.support import PATIENCE, ROOT, program


@pytest.fixture
def rag(tmp_path, tiny_model):
    settings = {"embedder": embed, "chunk_size": CHUNK_SIZE, "dtype": "float32", "chat_template": TOOL_TEMPLATE}
    with RagCache(tmp_path / "kb", model=tiny_model, **settings) as opened:
        opened.upsert("a.md", article(1, 2, 3), {"team": "hr"})
        yield opened


@pytest.fixture
def url(rag):
    with Server(rag) as server:
        yield server.listen()


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, timeout=PATIENCE) as opened:
        yield opened


@pytest.fixture
def compose():
    """Gives the configuration that docker compose makes of some files."""

    def configuration(*files, env_file=".env.example"):
        options = [f"--env-file={env_file}", *(f"--file={file}" for file in files)]
        line = [program("docker-compose"), *options, "config", "--format=json"]
        done = subprocess.run(line, cwd=ROOT, env={}, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    return configuration
