"""The connectors on a knowledge base that a server holds."""

import pytest
from langchain.agents import create_agent
from langchain_core.tools import create_retriever_tool
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.schema import Document
from llama_index.core.tools import RetrieverTool

import langchain_ragcache
import llama_index_ragcache
from ragcache.remote import RemoteRagCache
from ragcache_app.server import Server
from tests.connectors.support import FUSED, QUESTION, TEXTS, TOOL_TEMPLATE, call, script

OPTIONS = FUSED | {"max_tokens": 50}


async def langchain_agent(rag):
    own = langchain_ragcache.RagCacheRetriever(rag=rag, k=2)
    search = create_retriever_tool(langchain_ragcache.RagCacheRetriever(rag=rag, retriever=own), "search", "Searches.")
    agent = create_agent(langchain_ragcache.ChatRagCache(rag=rag, streaming=True, **OPTIONS), [search])
    message = (await agent.ainvoke({"messages": [QUESTION]}))["messages"][-1]
    return message.text, message.response_metadata["ragcache"]


async def llama_index_agent(rag):
    search = RetrieverTool.from_defaults(llama_index_ragcache.RagCacheRetriever(rag, k=2), name="search")
    output = await FunctionAgent(llm=llama_index_ragcache.RagCacheLLM(rag, **OPTIONS), tools=[search]).run(QUESTION)
    return str(output), output.raw["usage"]


@pytest.mark.parametrize("agent", [langchain_agent, llama_index_agent])
async def test_an_agent_searches_and_reuses_through_a_server(make_rag, agent, monkeypatch):
    rag = make_rag(chat_template=TOOL_TEMPLATE)
    script(monkeypatch, rag.engine, call("search", query=QUESTION), "In the signal house.")
    with Server(rag) as server, RemoteRagCache(server.listen()) as remote:
        retriever = llama_index_ragcache.RagCacheRetriever(remote)
        await retriever.ainsert(Document(id_="fares", text=TEXTS["fares.md"]))
        text, usage = await agent(remote)
        assert (text, usage["reused_tokens"] > 150) == ("In the signal house.", True)
        await retriever.adelete_ref_doc("fares")
        assert remote.status().documents == 0
