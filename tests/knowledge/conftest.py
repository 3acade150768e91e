import os
import uuid
import warnings

import pytest
from qdrant_client import QdrantClient

from tests.knowledge.fixtures import open_rag  # noqa: F401
from tests.knowledge.qdrant_server import API_KEY, Description, QdrantServer
from tests.knowledge.support import DATA


@pytest.fixture(autouse=True)
def key_on_loopback():
    warnings.filterwarnings("ignore", "Api key is used with an insecure connection")


@pytest.fixture(scope="session")
def description():
    return Description(next(DATA.glob("qdrant-openapi-*.json"))) if DATA else None


@pytest.fixture
def stand_in(description):
    server = QdrantServer(description)
    yield server
    server.close()


@pytest.fixture
def server(request):
    """The settings for a new collection on a server: the real one at RAGCACHE_TEST_QDRANT_URL, if that is set."""
    name = f"ragcache-test-{uuid.uuid4().hex}"
    if url := os.environ.get("RAGCACHE_TEST_QDRANT_URL"):
        key = os.environ.get("RAGCACHE_TEST_QDRANT_API_KEY")
    else:
        url, key = request.getfixturevalue("stand_in").url, API_KEY
    yield {"qdrant": url, "qdrant_api_key": key, "collection": name}
    client = QdrantClient(url=url, api_key=key, check_compatibility=False)
    for collection in (name, f"{name}_documents"):
        client.delete_collection(collection)


@pytest.fixture(params=["folder", "server"])
def place(request):
    return request.getfixturevalue("server") if request.param == "server" else {}


@pytest.fixture
def rag(open_rag, place):  # noqa: F811
    return open_rag(**place)
