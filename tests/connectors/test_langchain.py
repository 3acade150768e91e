"""Stock LangChain pipelines, with our model in them."""

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import HumanMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import ConfigurableField, RunnableLambda, RunnablePassthrough
from langchain_core.tools import create_retriever_tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_qdrant import QdrantVectorStore

from langchain_ragcache import ChatRagCache, RagCacheRetriever
from ragcache import InputError
from ragcache_app.demo import questions
from tests.connectors.support import (
    FUSED,
    QUESTION,
    TOOL_TEMPLATE,
    Ferry,
    cached_share,
    call,
    hashed_words,
    prompt_of,
    record,
    script,
)
from tests.support import SMALL_MODEL

SECTIONS = questions()[0].passages
ASKING = "Context: {context}\n\nQuestion: {question}"


class Words(Embeddings):
    embed_documents = staticmethod(hashed_words)

    def embed_query(self, text):
        return hashed_words([text])[0]


def joined(documents):
    return "\n\n".join(document.page_content for document in documents)


def chain(retriever, model, messages=(("user", ASKING),)):
    inputs = {"context": retriever | joined, "question": RunnablePassthrough()}
    return inputs | ChatPromptTemplate.from_messages(messages) | model


@pytest.fixture
def stock(make_rag):
    """Someone's own Qdrant retriever, and a knowledge base that follows its collection."""
    store = QdrantVectorStore.from_texts(SECTIONS, Words(), location=":memory:", collection_name="docs")
    rag = make_rag(qdrant=store.client, collection="docs", chat_template=TOOL_TEMPLATE)
    rag.follow()
    return store.as_retriever(), rag


@pytest.mark.parametrize(
    "messages",
    [
        [("user", ASKING)],
        [("user", "Question: {question} \nContext: {context} \nAnswer:")],
        [("system", "Use this: {context}"), ("user", "Hello."), ("ai", "Hello."), ("user", "{question}")],
    ],
    ids=["question last", "question first", "system message"],
)
def test_lcel_reuses_the_chunks_with_only_the_model_swapped(stock, messages, monkeypatch, record_property):
    retriever, rag = stock
    streams = record(monkeypatch, rag)
    chain(retriever, ChatRagCache(rag=rag, **FUSED), messages).invoke(QUESTION)
    share = cached_share(rag, streams, [document.page_content for document in retriever.invoke(QUESTION)])
    record_property("share", share)
    assert 0.95 <= share <= 1


@pytest.mark.parametrize("output_version", ["v0", "v1"])
async def test_an_agent_reuses_the_chunks_that_its_retriever_tool_returns(
    stock, output_version, monkeypatch, record_property
):
    retriever, rag = stock
    streams = record(monkeypatch, rag)
    script(monkeypatch, rag.engine, call("search", query=QUESTION), "In the signal house.")
    model = ChatRagCache(rag=rag, output_version=output_version, **FUSED | {"max_tokens": 50})
    agent = create_agent(model, [create_retriever_tool(retriever, "search", "Searches the handbook.")])
    messages = (await agent.ainvoke({"messages": [QUESTION]}))["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "ai"]
    assert messages[-1].text == "In the signal house."
    assert prompt_of(streams[1].answer).count(call("search", query=QUESTION)) == 1
    share = cached_share(rag, streams, [document.page_content for document in retriever.invoke(QUESTION)])
    record_property("share", share)
    assert 0.95 <= share <= 1


def test_escaped_text_is_a_reported_miss_with_the_right_answer(make_rag):
    rag = make_rag(model=SMALL_MODEL)
    retriever = RagCacheRetriever(rag=rag, k=1)
    retriever.add_documents([Document('Lost & found\nLost property is kept in the "old signal house".')])
    prompt = ChatPromptTemplate.from_template("{{context}}\n\n{{question}}", template_format="mustache")
    model = ChatRagCache(rag=rag, policy="qcfuse", max_tokens=20)
    asking = {"context": retriever | joined, "question": RunnablePassthrough()}
    raw_list = {"context": retriever, "question": RunnablePassthrough()} | ChatPromptTemplate.from_template(ASKING)
    for escaping in (asking | prompt, raw_list):
        message = (escaping | model).invoke(QUESTION)
        usage = message.response_metadata["ragcache"]
        assert (usage["policy"], usage["note"]) == ("exact", "the prompt holds no stored chunk")
        assert "signal house" in message.text


async def test_a_wrapped_retrievers_chunks_get_kv_in_the_background(make_rag, monkeypatch):
    rag, theirs = make_rag(), InMemoryVectorStore.from_texts(SECTIONS, Words()).as_retriever()
    wrapped = RagCacheRetriever(rag=rag, retriever=theirs)
    found = wrapped.invoke(QUESTION)
    assert found == theirs.invoke(QUESTION)
    more = await wrapped.ainvoke(QUESTION, k=6)
    rag.close()  # waits for the background

    rag = make_rag(rag.folder)
    assert rag.status().kv.entries == len(more) == 6
    streams = record(monkeypatch, rag)
    chain(RagCacheRetriever(rag=rag, retriever=theirs), ChatRagCache(rag=rag, **FUSED)).invoke(QUESTION)
    assert cached_share(rag, streams, [document.page_content for document in found]) >= 0.95


async def test_documents_are_added_replaced_filtered_and_deleted(make_rag):
    rag = make_rag()
    retriever = RagCacheRetriever(rag=rag)
    documents = [Document(SECTIONS[0], id="fleet"), Document(SECTIONS[5], metadata={"team": "quay"})]
    ids = retriever.add_documents(documents)
    assert ids == await retriever.aadd_documents(documents)
    assert (ids[0], rag.status().documents, rag.status().kv.entries) == ("fleet", 2, 2)

    [found] = await retriever.ainvoke("ferry", filter={"team": "quay"})
    assert (found.page_content, found.metadata["team"], found.metadata["document_id"]) == (SECTIONS[5], "quay", ids[1])
    assert RagCacheRetriever(rag=rag, filter={"team": "quay"}).invoke("ferry", filter=None) == [found]
    retriever.add_documents([Document(SECTIONS[1])], ids=["fleet"])
    assert await retriever.adelete(ids[1:])
    assert [document.page_content for document in retriever.invoke(QUESTION)] == [SECTIONS[1]]
    assert rag.status().kv.entries == 1


def test_documents_added_to_a_wrapped_retriever_reach_its_store_and_get_kv(make_rag):
    rag, store = make_rag(), InMemoryVectorStore(Words())
    assert RagCacheRetriever(rag=rag, retriever=store.as_retriever()).add_documents([Document(SECTIONS[0])], ["a"])
    assert store.get_by_ids(["a"])[0].page_content == SECTIONS[0]
    assert (rag.status().documents, rag.status().kv.entries) == (0, 1)


def test_wrong_use_is_refused(rag, make_rag):
    model, theirs = ChatRagCache(rag=rag), RunnableLambda(lambda query: [])
    image = HumanMessage([{"type": "image", "base64": "AAAA", "mime_type": "image/png"}])
    for message, use in {
        "ignores tools": lambda: ChatRagCache(rag=make_rag()).bind_tools([Ferry]).invoke("Hello."),
        "other than text": lambda: model.invoke([image]),
        "open another knowledge base": lambda: model.invoke("Hello.", model="other"),
        "own filter": lambda: RagCacheRetriever(rag=rag, retriever=theirs, filter={"team": "hr"}),
        "takes no documents": lambda: RagCacheRetriever(rag=rag, retriever=theirs).add_documents([]),
        "own store": lambda: RagCacheRetriever(rag=rag, retriever=theirs).delete(["crew.md"]),
        "one for each": lambda: RagCacheRetriever(rag=rag).add_documents([Document("a")], ids=["a", "b"]),
    }.items():
        with pytest.raises(ValueError, match=message):
            use()
    with pytest.warns(UserWarning, match="ignores max_new_tokens"):
        ChatRagCache(rag=rag, max_new_tokens=5)
    with pytest.raises(InputError, match="k must be"):
        RagCacheRetriever(rag=rag).invoke(QUESTION, k=0)


async def test_structured_output_is_parsed_or_raises(rag, monkeypatch):
    said = 'Marram", "cars": 0}}]</tool_call>'
    script(monkeypatch, rag.engine, *[said] * 3, *[" nonsense"] * 3)
    structured, ferry = ChatRagCache(rag=rag).with_structured_output(Ferry), Ferry(name="Marram", cars=0)
    assert [structured.invoke("Which?"), await structured.ainvoke("Which?")] == [ferry, ferry]
    assert list(structured.stream("Which?")) == [ferry]
    with pytest.raises(OutputParserException, match="no readable output"):
        structured.invoke("Which?")
    with pytest.raises(OutputParserException, match="no readable output"):
        [_ async for _ in structured.astream("Which?")]
    assert ChatRagCache(rag=rag).with_structured_output(Ferry, include_raw=True).invoke("Which?")["parsed"] is None


@pytest.mark.parametrize(("parallel", "names"), [(True, ["A", "B"]), (False, ["A"])])
def test_parallel_calls_can_be_turned_off(rag, monkeypatch, parallel, names):
    script(monkeypatch, rag.engine, call("Ferry", name="A", cars=1) + call("Ferry", name="B", cars=2))
    message = ChatRagCache(rag=rag).bind_tools([Ferry], parallel_tool_calls=parallel).invoke("Which?")
    assert [found["args"]["name"] for found in message.tool_calls] == names


def test_callbacks_get_each_token_once_and_the_usage(rag, monkeypatch):
    class Tokens(BaseCallbackHandler):
        def on_llm_new_token(self, token, **kwargs):
            seen.append(token)

    seen = []
    script(monkeypatch, rag.engine, "One two three")
    with get_usage_metadata_callback() as counted:
        ChatRagCache(rag=rag, streaming=True).invoke("Count.", {"callbacks": [Tokens()]})
    assert seen == ["One", " two", " three", ""]
    assert counted.usage_metadata[rag.model]["output_tokens"] == 4


def test_batches_keep_their_order_and_the_cache_tells_options_apart(rag):
    cache, prompts = InMemoryCache(), ["One.", "Two two.", "Three three three."]
    model = ChatRagCache(rag=rag, max_tokens=3, cache=cache, prefix_cache=False)
    expected = [rag.chat([{"role": "user", "content": text}], max_tokens=3).text for text in prompts]
    assert [message.text for message in model.batch(prompts)] == expected
    assert ChatRagCache(rag=rag, max_tokens=1, cache=cache, prefix_cache=False).invoke("One.").text != expected[0]
    assert model.profile["max_input_tokens"] == 4096


async def test_a_wrapped_retriever_gets_the_calls_own_filter(make_rag):
    store = InMemoryVectorStore.from_texts(["mine", "theirs"], DeterministicFakeEmbedding(size=8))
    theirs = store.as_retriever().configurable_fields(search_kwargs=ConfigurableField(id="search"))
    wrapped = RagCacheRetriever(rag=make_rag(), retriever=theirs)
    config = {"configurable": {"search": {"filter": lambda document: document.page_content == "mine"}}}
    for found in wrapped.invoke("x", config), await wrapped.ainvoke("x", config), wrapped.batch(["x"], config)[0]:
        assert [document.page_content for document in found] == ["mine"]
