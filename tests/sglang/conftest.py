from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.sglang.server import PLUGIN, Server

FAILING_WORD = " catastrophe"


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """As awkward as SGLang gets: small prefill chunks mixed with decodes, pages, and frequent retraction."""
    [failing] = AutoTokenizer.from_pretrained(tiny_model)(FAILING_WORD)["input_ids"]
    awkward = "--chunked-prefill-size", 128, "--page-size", 16, "--enable-mixed-chunk"
    env = {"SGLANG_TEST_RETRACT": "1", "RAGCACHE_TEST_FAILING_TOKEN": str(failing)}
    with Server(Path(tiny_model), tmp_path_factory.mktemp("sglang"), *PLUGIN, *awkward, env=env) as running:
        yield running


@pytest.fixture
def backend_settings(server):
    return server.settings
