import itertools
import os
import socket

import pytest
import torch
from hypothesis import settings

from ragcache.engine import Engine
from ragcache.settings import EngineSettings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

for name in [name for name in os.environ if name.startswith("RAGCACHE_") and not name.startswith("RAGCACHE_TEST_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import save_tiny_model  # imports transformers, and with it Triton

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def make_engine(tmp_path, tiny_model):
    """Opens engines on the tiny model, in float32, and closes them after the test."""
    engines, numbers = [], itertools.count()

    def make(folder=None, tenant="tenant", **overrides):
        settings = EngineSettings(**{"model": tiny_model, "dtype": "float32"} | overrides)
        engines.append(Engine(folder or tmp_path / f"kb{next(numbers)}", tenant, settings))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture
def refusing_proxy(monkeypatch):
    """The environment names a proxy, for every host, at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield
