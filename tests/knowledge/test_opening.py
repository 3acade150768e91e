"""Opening a knowledge base, and the errors that must lose nothing."""

import json
import stat

import pytest
from qdrant_client import QdrantClient

from ragcache import BackendError, InputError, LockedError
from tests.knowledge.qdrant_server import API_KEY
from tests.knowledge.support import article, chat, embed, files_with, found, held, paragraph, spans
from tests.support import save_tiny_model


def test_kv_and_model_are_remembered_across_a_restart(open_rag, tiny_model):
    with open_rag() as rag:
        rag.upsert("a", article(1))
        rag.precompute([paragraph(2)])
    rag = open_rag(model=None)
    assert rag.model == tiny_model
    assert chat(rag, paragraph(1)).reused_tokens > 0
    assert chat(rag, paragraph(2)).reused_tokens > 0
    assert stat.S_IMODE(rag.folder.stat().st_mode) == 0o700


def test_an_empty_knowledge_base_says_to_ingest(open_rag):
    rag = open_rag()
    assert rag.search("anything") == []
    assert rag.remove("a") == 0
    with pytest.raises(InputError, match="is empty: add documents"):
        rag.ask("anything")


def test_a_folder_has_one_owner_at_a_time(open_rag):
    first = open_rag()
    first.upsert("a", article(1))
    with pytest.raises(LockedError, match="open elsewhere"):
        open_rag()
    first.close()
    with pytest.raises(InputError, match="closed"):
        first.search("x")
    assert found(open_rag()) == [("a", paragraph(1))]


def test_an_unknown_model_is_not_remembered(open_rag, tmp_path):
    (tmp_path / "no-model").mkdir()
    with open_rag(model=tmp_path / "no-model") as rag, pytest.raises(InputError, match="no-model"):
        rag.upsert("a", article(1))
    assert open_rag().upsert("a", article(1)).added == 1


def test_another_model_is_refused_until_it_is_switched_to(open_rag, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    with open_rag() as rag:
        rag.upsert("a", article(1, 2))
    with pytest.raises(InputError, match="--switch-model"):
        open_rag(model=other)
    with pytest.raises(InputError):
        open_rag(model=tmp_path, switch_model=True)
    with open_rag() as rag:
        assert held(rag) == spans(1, 2)
    with open_rag(model=other, switch_model=True) as rag:
        assert held(rag) == set()
        assert rag.sync().computed_chunks == 2
    rag = open_rag(model=None)
    assert rag.model == other
    assert chat(rag, paragraph(1)).reused_tokens > 0


@pytest.mark.parametrize(
    "embedder", [lambda texts: embed(texts, "other"), lambda texts: embed(texts)[:, :32]], ids=["same size", "shorter"]
)
def test_another_embedder_is_an_error_for_searching_and_writing(open_rag, place, embedder):
    with open_rag(**place) as rag:
        rag.upsert("a", article(1, 2))
    with open_rag(**place, embedder=embedder) as rag:
        for action in (lambda: rag.search("x"), lambda: rag.upsert("b", article(3))):
            with pytest.raises(InputError, match="were not made by"):
                action()
    with open_rag(**place, embedder=None) as rag:
        with pytest.raises(InputError, match="pass it as `embedder=`"):
            rag.search("x")
        assert rag.remove("a") == 1


def test_a_wrong_embedder_function_is_named(open_rag):
    with pytest.raises(InputError, match="list of texts"):
        open_rag(embedder=lambda texts: [0.5, 0.5]).upsert("a", article(1))


def test_the_default_embedder_finds_by_meaning(open_rag):
    rag = open_rag(embedder=None, precompute="lazy")
    rag.upsert("leave", "Staff get twenty-five days of paid holiday a year.")
    rag.upsert("parking", "Cars must be left in the north garage.")
    assert rag.search("How much vacation do I have?", k=1)[0].document_id == "leave"


@pytest.mark.parametrize("settings", [{"modle": "x"}, {"precompute": "some"}, {"collection": "../x"}, {"qdrant": "x"}])
def test_a_wrong_setting_is_named(open_rag, settings):
    with pytest.raises(InputError, match=r"modle|precompute|collection|Qdrant folder"):
        open_rag(**settings)
    open_rag()


def test_a_newer_format_is_refused(open_rag):
    with open_rag() as rag:
        rag.precompute([paragraph(1)])
    manifest = rag.folder / "ragcache.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="upgrade ragcache"):
        open_rag()


def test_the_server_is_remembered_and_its_key_is_not(open_rag, stand_in):
    with open_rag(qdrant=stand_in.url, qdrant_api_key=API_KEY, collection="docs") as rag:
        rag.upsert("a", article(1))
    assert files_with(rag.folder, API_KEY) == []
    with pytest.raises(BackendError, match="RAGCACHE_QDRANT_API_KEY"):
        open_rag()
    with pytest.raises(InputError, match="belongs to the collection docs"):
        open_rag(qdrant_api_key=API_KEY, collection="other")
    with open_rag(qdrant_api_key=API_KEY) as rag:
        assert found(rag) == [("a", paragraph(1))]
    stand_in.close()
    with pytest.raises(BackendError, match="did not answer"):
        open_rag(qdrant_api_key=API_KEY)


def test_a_client_that_was_passed_in_stays_open(open_rag):
    client = QdrantClient(":memory:")
    with open_rag(qdrant=client, collection="docs") as rag:
        rag.upsert("a", article(1))
    assert client.count("docs").count == 1
    with pytest.raises(InputError, match="pass that client"):
        open_rag()


def test_two_knowledge_bases_share_nothing(open_rag):
    open_rag("one").upsert("a", article(1))
    other = open_rag("two")
    assert chat(other, paragraph(1)).reused_tokens == 0
    assert other.upsert("a", article(1)).computed_chunks == 1


def test_documents_are_private_in_a_folder_that_others_can_read(open_rag, tmp_path):
    (tmp_path / "kb").mkdir(mode=0o755)
    open_rag().upsert("a", article(1))
    assert not any((tmp_path / "kb" / name).stat().st_mode & 0o077 for name in ("kv", "qdrant", "ragcache.sqlite"))


def test_another_servers_collection_of_the_same_name_erases_nothing(open_rag, server):
    with open_rag(**server) as rag:
        rag.upsert("a", article(1))
        before = held(rag)
    other = {"qdrant": QdrantClient(":memory:"), "collection": server["collection"]}
    open_rag("other", **other).upsert("b", article(2))
    with pytest.raises(InputError, match="use another folder"):
        open_rag(**other)
    assert held(open_rag(**server)) == before


def test_a_qdrant_on_loopback_is_not_reached_through_a_proxy(open_rag, stand_in, refusing_proxy):
    assert open_rag(qdrant=stand_in.url, qdrant_api_key=API_KEY).status().documents == 0
