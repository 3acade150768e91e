"""What a connector adds to the library call that it makes.

    python -m benchmarks.connectors_overhead

Each connector call alternates with the same call on the library, and the median of the differences is printed. The
model is a tiny random one, so that its own noise hides nothing. A prompt has 8 chunks, and a reply 16 tokens.
"""

import asyncio
import inspect
import statistics
import time
from tempfile import TemporaryDirectory

from llama_index.core.llms import ChatMessage

import langchain_ragcache
import llama_index_ragcache
from ragcache import Document, RagCache
from ragcache_app.demo import questions
from tests.support import save_tiny_model, word_vectors

RUNS = 60
OPTIONS = {"max_tokens": 16, "policy": "block"}


async def milliseconds(call):
    """Runs a call of any kind to its end."""
    started = time.perf_counter()
    result = call()
    if inspect.isawaitable(result):
        result = await result
    if inspect.isasyncgen(result):
        [_ async for _ in result]
    elif inspect.isgenerator(result):
        list(result)
    return (time.perf_counter() - started) * 1000


async def compare(rag, question):
    prompt = "\n\n".join([*(hit.text for hit in rag.search(question)), question])
    messages, turn = [{"role": "user", "content": prompt}], [ChatMessage(prompt)]
    chat, llm = langchain_ragcache.ChatRagCache(rag=rag, **OPTIONS), llama_index_ragcache.RagCacheLLM(rag, **OPTIONS)
    documents, nodes = langchain_ragcache.RagCacheRetriever(rag=rag), llama_index_ragcache.RagCacheRetriever(rag)

    async def astream():
        return aiter(await rag.astream_chat(messages, **OPTIONS))

    calls = {  # the library's, LangChain's, LlamaIndex's
        "chat": (lambda: rag.chat(messages, **OPTIONS), lambda: chat.invoke(prompt), lambda: llm.chat(turn)),
        "async chat": (lambda: rag.achat(messages, **OPTIONS), lambda: chat.ainvoke(prompt), lambda: llm.achat(turn)),
        "stream": (
            lambda: iter(rag.stream_chat(messages, **OPTIONS)),
            lambda: chat.stream(prompt),
            lambda: llm.stream_chat(turn),
        ),
        "async stream": (astream, lambda: chat.astream(prompt), lambda: llm.astream_chat(turn)),
        "search": (lambda: rag.search(question), lambda: documents.invoke(question), lambda: nodes.retrieve(question)),
    }
    print("| Call | Library, ms | LangChain adds, ms | LlamaIndex adds, ms |\n|---|---|---|---|")
    for name, ways in calls.items():
        runs = [[await milliseconds(way) for way in ways] for _ in range(RUNS)]
        columns = zip(*((own, first - own, second - own) for own, first, second in runs), strict=True)
        print(f"| {name} |", *(f"{statistics.median(column):.2f} |" for column in columns))


def main():
    asked = questions()[0]
    with (
        TemporaryDirectory() as folder,
        RagCache(f"{folder}/kb", model=save_tiny_model(f"{folder}/model"), embedder=word_vectors) as rag,
    ):
        rag.upsert_many(Document(str(number), text) for number, text in enumerate(asked.passages))
        asyncio.run(compare(rag, asked.text))


if __name__ == "__main__":
    main()
