"""What a release stored must go on opening. Each folder here is a knowledge base in the format of that number."""

import shutil
from pathlib import Path

from ragcache import RagCache
from tests.support import word_vectors

TEXT = "The harbour lantern burns through winter."


def test_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("1"), tmp_path / "kb")
    with RagCache(folder, embedder=word_vectors, dtype="bfloat16") as rag:
        assert (rag.document("harbour.md").text, rag.document("harbour.md").metadata) == (TEXT, {"team": "port"})
        answer = rag.ask("Which lantern?", filter={"team": "port"}, policy="block", max_tokens=1)
        assert [hit.text for hit in answer.sources] == [TEXT]
        assert answer.usage.reused_tokens > 5
        assert rag.upsert("harbour.md", TEXT, {"team": "port"}).unchanged == 1
