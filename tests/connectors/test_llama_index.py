"""Stock LlamaIndex pipelines, with our LLM in them."""

import llama_index.core
import pytest
from llama_index.core import Document, PromptTemplate, StorageContext, VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ImageBlock
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.llms import ChatMessage
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.query_engine import CitationQueryEngine, RetrieverQueryEngine
from llama_index.core.response_synthesizers import TreeSummarize
from llama_index.core.schema import QueryBundle, TextNode
from llama_index.core.tools import RetrieverTool
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import QdrantClient
from transformers import AutoTokenizer

from llama_index_ragcache import RagCacheLLM, RagCacheRetriever
from ragcache import InputError
from tests.connectors.support import (
    FUSED,
    QUESTION,
    TEXTS,
    Ferry,
    cached_share,
    call,
    hashed_words,
    prompt_of,
    record,
    script,
)

DOCUMENTS = [Document(id_=name, text=text, metadata={"file": name}) for name, text in TEXTS.items()]
NODES = SentenceSplitter(chunk_size=200, chunk_overlap=40).get_nodes_from_documents(DOCUMENTS)


class Words(BaseEmbedding):
    def _get_text_embedding(self, text):
        return hashed_words([text])[0]

    def _get_query_embedding(self, query):
        return self._get_text_embedding(query)

    async def _aget_query_embedding(self, query):
        return self._get_text_embedding(query)


@pytest.fixture
def stock(make_rag):
    """Someone's own Qdrant index, and a knowledge base that follows its collection."""
    client = QdrantClient(":memory:")
    storage = StorageContext.from_defaults(vector_store=QdrantVectorStore("docs", client))
    index = VectorStoreIndex(NODES, storage_context=storage, embed_model=Words())
    rag = make_rag(qdrant=client, collection="docs")
    rag.follow()
    return index, rag


def query(mode, **more):
    return lambda index, llm: index.as_query_engine(llm, response_mode=mode, similarity_top_k=4, **more).query(QUESTION)


def chat(mode):
    history = [ChatMessage("Hello."), ChatMessage("Hello.", role="assistant")]
    extra = {"skip_condense": True} if mode == "condense_plus_context" else {}
    return lambda index, llm: index.as_chat_engine(mode, llm, similarity_top_k=4, **extra).chat(QUESTION, history)


ENGINES = {
    "compact": query("compact"),
    "compact, streaming": query("compact", streaming=True),
    "refine": query("refine"),
    "tree_summarize": query("tree_summarize"),
    "citation": lambda index, llm: CitationQueryEngine.from_args(index, llm, similarity_top_k=4).query(QUESTION),
    "context chat": chat("context"),
    "condense plus context chat": chat("condense_plus_context"),
}


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_an_engine_reuses_the_chunks_with_only_the_llm_swapped(stock, engine, monkeypatch, record_property):
    index, rag = stock
    streams = record(monkeypatch, rag)
    assert str(engine(index, RagCacheLLM(rag=rag, **FUSED))) == streams[-1].answer.text
    share = cached_share(
        rag, streams, [node.text for node in index.as_retriever(similarity_top_k=4).retrieve(QUESTION)]
    )
    record_property("share", share)
    assert 0.95 <= share <= 1


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_function_agent_reuses_the_chunks_that_its_tool_returns(rag, streaming, monkeypatch, record_property):
    streams, retriever = record(monkeypatch, rag), RagCacheRetriever(rag, k=3)
    script(monkeypatch, rag.engine, call("search", input=QUESTION), "In the signal house.")
    tool = RetrieverTool.from_defaults(retriever, name="search", description="Searches the handbook.")
    agent = FunctionAgent(llm=RagCacheLLM(rag, **FUSED | {"max_tokens": 50}), tools=[tool], streaming=streaming)
    output = await agent.run(QUESTION)
    assert str(output) == "In the signal house."
    assert prompt_of(streams[1].answer).count(call("search", input=QUESTION)) == 1
    share = cached_share(rag, streams, [node.text for node in output.tool_calls[0].tool_output.raw_output])
    record_property("share", share)
    assert 0.95 <= share <= 1


async def test_structured_output_is_parsed_or_raises(rag, monkeypatch):
    whole = call("Ferry", name="Marram", cars=0)
    script(monkeypatch, rag.engine, *[whole.rpartition('"name": "')[2]] * 2, whole, " nonsense")
    llm, prompt, ferry = RagCacheLLM(rag), PromptTemplate("Which?"), Ferry(name="Marram", cars=0)
    assert [llm.structured_predict(Ferry, prompt), await llm.astructured_predict(Ferry, prompt)] == [ferry, ferry]
    assert list(llm.stream_structured_predict(Ferry, prompt))[-1] == ferry
    with pytest.raises(ValueError, match=r"called no tool.*nonsense"):
        llm.structured_predict(Ferry, prompt)


def test_a_template_without_tools_is_refused_or_asked_for_json(make_rag, monkeypatch):
    rag, prompt = make_rag(), PromptTemplate("Which?")
    with pytest.raises(ValueError, match="ignores tools"):
        RagCacheLLM(rag).structured_predict(Ferry, prompt)
    script(monkeypatch, rag.engine, '{"name": "Marram", "cars": 0}')
    assert RagCacheLLM(rag, is_function_calling_model=False).structured_predict(Ferry, prompt).name == "Marram"


async def test_a_wrapped_retrievers_chunks_get_kv_in_the_background(make_rag, monkeypatch):
    rag, theirs = make_rag(), VectorStoreIndex(NODES, embed_model=Words()).as_retriever(similarity_top_k=4)
    found = theirs.retrieve(QUESTION)
    assert RagCacheRetriever(rag, theirs, k=2).retrieve(QUESTION) == found[:2]
    assert await RagCacheRetriever(rag, theirs).aretrieve(QUESTION) == found
    rag.close()  # waits for the background

    rag = make_rag(rag.folder)
    streams = record(monkeypatch, rag)
    await RetrieverQueryEngine.from_args(RagCacheRetriever(rag, theirs), RagCacheLLM(rag, **FUSED)).aquery(QUESTION)
    assert cached_share(rag, streams, [node.text for node in found]) >= 0.95


async def test_documents_and_nodes_are_inserted_filtered_and_deleted(make_rag):
    rag = make_rag()
    retriever, crew = RagCacheRetriever(rag), [node for node in NODES if node.ref_doc_id == "crew.md"]
    await retriever.ainsert_nodes(crew)
    await retriever.ainsert(DOCUMENTS[1])
    assert rag.status().documents == len(crew) + 1
    best = (await retriever.aretrieve(QUESTION))[0]
    assert ("signal house" in best.text, best.node.ref_doc_id) == (True, "fares.md")
    filtered = RagCacheRetriever(rag, similarity_top_k=2, filter={"file": "crew.md"}).retrieve(QUESTION)
    assert [node.metadata["file"] for node in filtered] == ["crew.md"] * 2

    await retriever.adelete_nodes([crew[0].id_])
    assert rag.status().documents == len(crew)
    await retriever.adelete_ref_doc("crew.md")
    assert [document.document_id for document in rag.documents()] == ["fares.md"]
    retriever.delete_ref_doc("fares.md")
    assert rag.status().kv.entries == 0


def test_the_llm_reads_only_the_metadata_that_is_named(rag):
    [hidden], [shown] = (RagCacheRetriever(rag, k=1, llm_metadata_keys=k).retrieve(QUESTION) for k in ([], ["source"]))
    assert hidden.node.get_content("llm") == hidden.text
    assert shown.node.get_content("llm") == f"source: fares.md\n\n{hidden.text}"


def test_roles_survive_and_a_formatted_prompt_stays_raw(rag, monkeypatch):
    streams, llm = record(monkeypatch, rag), RagCacheLLM(rag, max_tokens=1)
    llm.chat([ChatMessage("Be brief.", role="developer"), ChatMessage("Hi.", role="model"), ChatMessage("Well?")])
    assert prompt_of(streams[0].answer) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\nHi.<|im_end|>\n"
        "<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert llm.complete("Once upon", formatted=True).additional_kwargs["ragcache"]["prompt_tokens"] == 2
    assert RagCacheLLM(rag, is_chat_model=False, max_tokens=1).complete("Once upon").raw["usage"]["prompt_tokens"] == 2


def test_callbacks_count_the_models_own_tokens_once_and_the_window_is_true(rag):
    counter = TokenCountingHandler()
    llm = RagCacheLLM(rag, max_tokens=3, callback_manager=CallbackManager([counter]))
    responses = [llm.complete("Hello."), list(llm.stream_chat([ChatMessage("Hello.")]))[-1]]
    counts = [(event.prompt_token_count, event.completion_token_count) for event in counter.llm_token_counts]
    assert counts == [(response.additional_kwargs["ragcache"]["prompt_tokens"], 3) for response in responses]
    assert (llm.metadata.context_window, llm.metadata.num_output, llm.metadata.model_name) == (4096, 3, rag.model)


def test_wrong_use_is_refused(rag):
    theirs = RagCacheRetriever(rag)
    for message, use in {
        "only text": lambda: RagCacheLLM(rag).chat([ChatMessage(blocks=[ImageBlock(image=b"AAAA")])]),
        "max_new_tokens": lambda: RagCacheLLM(rag, max_new_tokens=5),
        "at least 1": lambda: RagCacheRetriever(rag, k=0),
        "not a wrapped": lambda: RagCacheRetriever(rag, theirs, filter={"team": "hr"}),
        "own index": lambda: RagCacheRetriever(rag, theirs).delete_ref_doc("crew.md"),
    }.items():
        with pytest.raises(ValueError, match=message):
            use()


def test_a_node_that_the_citation_engine_cuts_is_missed_until_its_size_is_raised(make_rag, monkeypatch):
    rag, text = make_rag(), f"{TEXTS['crew.md']}\n{TEXTS['fares.md']}"
    rag.precompute([text])
    index, streams = VectorStoreIndex([TextNode(text=text)], embed_model=Words()), record(monkeypatch, rag)
    for size in (512, 1024):
        CitationQueryEngine.from_args(index, RagCacheLLM(rag, **FUSED), citation_chunk_size=size).query(QUESTION)
    assert streams[0].answer.usage.note == "the prompt holds no stored chunk"
    assert cached_share(rag, streams[1:], [text]) >= 0.95


def test_with_the_models_tokenizer_a_prompt_that_fills_the_window_fits(rag, monkeypatch):
    texts, llm = [f"Sailing {number:09} left on time." for number in range(300)], RagCacheLLM(rag, max_tokens=64)
    script(monkeypatch, rag.engine, *["On time."] * 9)
    with pytest.raises(InputError, match="window is 4,096"):
        TreeSummarize(llm).get_response(QUESTION, texts)
    monkeypatch.setattr(llama_index.core, "global_tokenizer", AutoTokenizer.from_pretrained(rag.model).encode)
    assert TreeSummarize(llm).get_response(QUESTION, texts) == "On time."


def test_a_transformed_query_is_searched_and_a_chunks_id_deletes_nothing_silently(rag):
    retriever = RagCacheRetriever(rag, k=1)
    [found] = retriever.retrieve(QueryBundle("harbour", custom_embedding_strs=[QUESTION]))
    assert found.text == rag.search(QUESTION, 1)[0].text != rag.search("harbour", 1)[0].text
    with pytest.warns(UserWarning, match="ref_doc_id"):
        retriever.delete_nodes([found.node_id])
