"""An agent of each framework searches the knowledge base through a tool, on SmolLM2-1.7B (7 GB). Needs langchain."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain.agents import create_agent
from langchain_core.tools import create_retriever_tool
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.tools import RetrieverTool
from sample import PASSAGES, QUESTION, report

import langchain_ragcache
import llama_index_ragcache
from ragcache import Document, RagCache

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEMPLATE = Path(__file__).with_name("smollm2_tools.jinja").read_text()  # the model's own template has no tools
TOOL = {"name": "search_handbook", "description": "Searches the ferry company's handbook."}
ASKED = f"Search the handbook: {QUESTION}"
OPTIONS = {"max_tokens": 48, "policy": "qcfuse"}  # `auto` would prefill so short a context exactly


def langchain_agent(rag):
    search = create_retriever_tool(langchain_ragcache.RagCacheRetriever(rag=rag, k=2), **TOOL)
    agent = create_agent(langchain_ragcache.ChatRagCache(rag=rag, **OPTIONS), [search])
    messages = agent.invoke({"messages": [ASKED]})["messages"]
    print("LangChain called", [(call["name"], call["args"]) for call in messages[1].tool_calls])
    report(messages[-1].text, messages[-1].response_metadata["ragcache"])


async def llama_index_agent(rag):
    search = RetrieverTool.from_defaults(llama_index_ragcache.RagCacheRetriever(rag=rag, k=2), **TOOL)
    output = await FunctionAgent(llm=llama_index_ragcache.RagCacheLLM(rag=rag, **OPTIONS), tools=[search]).run(ASKED)
    print("LlamaIndex called", [(call.tool_name, call.tool_kwargs) for call in output.tool_calls])
    report(output, output.raw["usage"])


with TemporaryDirectory() as folder, RagCache(folder, model=MODEL, chat_template=TEMPLATE) as rag:
    rag.upsert_many(Document(str(number), text) for number, text in enumerate(PASSAGES[4:6]))
    langchain_agent(rag)
    asyncio.run(llama_index_agent(rag))
