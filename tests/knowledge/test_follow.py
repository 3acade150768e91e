"""Collections that stock LlamaIndex and LangChain write, and ours as they read them."""

import time

import pytest
from langchain_core.documents import Document as LangChainDocument
from langchain_core.embeddings import Embeddings
from langchain_qdrant import QdrantVectorStore as LangChainStore
from llama_index.core import Document as LlamaIndexDocument
from llama_index.core import VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.vector_stores.qdrant import QdrantVectorStore as LlamaIndexStore
from qdrant_client import QdrantClient, models

from ragcache import BackendError, InputError
from tests.knowledge.qdrant_server import API_KEY, Refused
from tests.knowledge.support import article, chat, embed, finish_background, found, held, paragraph, spans

pytestmark = pytest.mark.filterwarnings("ignore:Payload indexes have no effect")

WORDY = {"team": "hr", "summary": article(50, 51)}  # LlamaIndex embeds metadata with the text


class LangChainEmbeddings(Embeddings):
    def embed_documents(self, texts):
        return embed(texts).tolist()

    def embed_query(self, text):
        return embed([text])[0].tolist()


class LlamaIndexEmbedding(BaseEmbedding):
    def _get_text_embedding(self, text):
        return embed([text])[0].tolist()

    _get_query_embedding = _aget_query_embedding = _get_text_embedding


class LangChain:
    def __init__(self, client, vector_name):
        params = models.VectorParams(size=64, distance=models.Distance.COSINE)
        client.create_collection("docs", {"other": params, vector_name: params} if vector_name else params)
        self._store = LangChainStore(client, "docs", LangChainEmbeddings(), vector_name=vector_name or "")
        self._ids = {}

    def add(self, name, text, metadata):
        self._ids[name] = self._store.add_documents([LangChainDocument(text, metadata={"source": name, **metadata})])

    def delete(self, name):
        self._store.delete(self._ids.pop(name))


class LlamaIndex:
    def __init__(self, client, vector_name):
        if vector_name:
            client.create_collection("docs", {vector_name: models.VectorParams(size=64, distance="Cosine")})
        store = LlamaIndexStore("docs", client=client, dense_vector_name=vector_name)
        self._index = VectorStoreIndex.from_vector_store(store, embed_model=LlamaIndexEmbedding())

    def add(self, name, text, metadata):
        self._index.insert(LlamaIndexDocument(id_=name, text=text, metadata=metadata))

    def delete(self, name):
        self._index.delete_ref_doc(name)


@pytest.fixture
def client():
    return QdrantClient(":memory:")


@pytest.fixture(params=[(LangChain, None), (LangChain, "dense"), (LlamaIndex, None), (LlamaIndex, "dense")], ids=str)
def theirs(request, client):
    kind, vector_name = request.param
    store = kind(client, vector_name)
    store.add("a", paragraph(1), WORDY)
    store.add("b", paragraph(2), WORDY | {"team": "it"})
    return store


def contents(client):
    return client.get_collections(), client.get_collection("docs"), client.scroll("docs", with_vectors=True)


def test_follow_notices_adds_edits_and_deletes_and_never_writes(open_rag, client, theirs, monkeypatch):
    def follow():
        before = contents(client)
        with open_rag(qdrant=client, collection="docs", embedder=lambda texts: pytest.fail("embedded")) as rag:
            done, stored = rag.follow(), held(rag)
        assert contents(client) == before
        return done.computed_chunks, done.dropped, done.in_grace, stored

    assert follow() == (2, 0, 0, spans(1, 2))
    theirs.delete("a")
    theirs.delete("b")
    theirs.add("a", paragraph(3), {})
    assert follow() == (1, 0, 2, spans(1, 2, 3))
    theirs.add("b", paragraph(2), {})
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 601)
    assert follow() == (0, 1, 0, spans(2, 3))


def test_their_collection_is_searched_and_answered_from(open_rag, client, theirs):
    rag = open_rag(qdrant=client, collection="docs")
    assert chat(rag, paragraph(3)).reused_tokens == 0
    theirs.add("c", paragraph(3), {})
    rag.follow()
    assert chat(rag, paragraph(3)).reused_tokens > 0
    assert found(rag, team="it") == found(rag, document_id="b") == [("b", paragraph(2))]
    assert (rag.status().documents, rag.status().kv.coverage) == (3, 1)

    theirs.add("d", paragraph(4), {})
    assert rag.ask(paragraph(4), k=1, policy="block", max_tokens=1).sources[0].document_id == "d"
    finish_background(rag)
    assert held(rag) == spans(1, 2, 3, 4)

    before = contents(client)
    for write in (lambda: rag.upsert("e", article(5)), lambda: rag.remove("a")):
        with pytest.raises(InputError, match="never writes to it"):
            write()
    assert contents(client) == before


def test_searching_their_collection_with_another_embedder_is_an_error(open_rag, client, theirs):
    with pytest.raises(InputError, match="were not made by"):
        open_rag(qdrant=client, collection="docs", embedder=lambda texts: embed(texts, "other")).search("x")


def test_following_a_collection_that_is_not_there_creates_nothing(open_rag, client):
    with pytest.raises(InputError, match="no collection docs"):
        open_rag(qdrant=client, collection="docs").follow()
    assert client.get_collections().collections == []


def test_a_scroll_that_breaks_off_drops_nothing(open_rag, stand_in, monkeypatch):
    monkeypatch.setattr("ragcache.knowledge.qdrant._SERVER_PAGE", 2)
    client = QdrantClient(url=stand_in.url, api_key=API_KEY, check_compatibility=False)
    client.create_collection("docs", models.VectorParams(size=1, distance="Dot"))
    payloads = [*({"page_content": paragraph(seed)} for seed in range(5)), {}, {"_node_content": "{"}, {"text": 1}]
    client.upsert("docs", [models.PointStruct(id=n, vector=[1], payload=payload) for n, payload in enumerate(payloads)])
    rag = open_rag(qdrant=stand_in.url, qdrant_api_key=API_KEY, collection="docs", follow_grace=0)
    stand_in.requests.clear()
    assert rag.follow().chunks == 5
    assert set(stand_in.requests) == {("POST", "/points/scroll")}

    def refuse_the_second_page(method, route):
        if stand_in.requests:
            raise Refused("overloaded")

    stand_in.requests.clear()
    stand_in.before_request = refuse_the_second_page
    with pytest.raises(BackendError, match="overloaded"):
        rag.follow()
    assert held(rag) == spans(*range(5))


def test_both_stock_stores_read_our_collection(open_rag, client):
    rag = open_rag(qdrant=client, collection="docs", precompute="lazy")
    rag.upsert("a", article(1, 2), {"team": "hr"})
    rag.upsert("b", article(3), {"team": "it"})

    (document,) = LangChainStore(client, "docs", LangChainEmbeddings()).similarity_search(paragraph(2), k=1)
    assert (document.page_content, document.metadata["team"]) == (paragraph(2), "hr")

    index = VectorStoreIndex.from_vector_store(LlamaIndexStore("docs", client=client), LlamaIndexEmbedding())
    filters = MetadataFilters(filters=[MetadataFilter(key="team", value="it")])
    (node,) = index.as_retriever(filters=filters).retrieve(paragraph(2))
    assert (node.text, node.metadata, node.node.ref_doc_id) == (paragraph(3), {"team": "it"}, "b")


@pytest.mark.parametrize("public", [{"team": "hr"}, {}])
def test_filters_reach_nested_metadata_beside_a_text_field(open_rag, public):
    client, texts = QdrantClient(":memory:"), [paragraph(1), paragraph(2)]
    client.create_collection("docs", models.VectorParams(size=64, distance="Cosine"))
    payloads = [{"text": texts[0], "metadata": {"secret": 1}}, {"text": texts[1], "metadata": public}]
    client.upload_collection("docs", embed(texts), payloads, ids=[2, 1])  # the layout is read from the first
    rag = open_rag(qdrant=client, collection="docs")
    assert [hit.text for hit in rag.search("any", filter={"secret": None})] == [texts[1]]
