import pytest

from tests.ingest.files import write
from tests.knowledge.fixtures import open_rag  # noqa: F401
from tests.knowledge.support import article


@pytest.fixture
def rag(open_rag):  # noqa: F811
    return open_rag()


@pytest.fixture
def docs(tmp_path):
    return write(tmp_path / "docs", {"a.md": article(1, 2), "sub/b.txt": article(3)})
