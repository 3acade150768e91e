from contextlib import closing

import pytest
from obstore.store import LocalStore

from tests.knowledge.conftest import description, key_on_loopback, open_rag, server, stand_in  # noqa: F401
from tests.shared.s3 import S3, Relay


@pytest.fixture(scope="session")
def running_s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def s3(running_s3, monkeypatch):
    for name, value in running_s3.env.items():
        monkeypatch.setenv(name, value)
    return running_s3


@pytest.fixture
def relay(s3, monkeypatch):
    with closing(Relay(s3.port)) as running:
        monkeypatch.setenv("AWS_ENDPOINT", running.url)
        yield running


@pytest.fixture(params=["file", "s3"])
def shared(request, tmp_path):
    """A shared store's URL, and a client of the test's own."""
    if request.param == "file":
        return (tmp_path / "shared kv").as_uri(), LocalStore(tmp_path / "shared kv", mkdir=True)
    s3 = request.getfixturevalue("s3")
    return (url := s3.url()), s3.objects(url)
