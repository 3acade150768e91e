"""What every way of calling a model must do, in both frameworks."""

import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest
from llama_index.core.llms import ChatMessage

from langchain_ragcache import ChatRagCache
from llama_index_ragcache import RagCacheLLM
from ragcache import BackendError, InputError
from ragcache.fusion.plan import Reuse
from tests.connectors.support import FUSED, QUESTION, record, script

PATIENCE = 30


class LangChain:
    """Each call gives pairs of new text and usage."""

    def __init__(self, rag, **options):
        self.model = ChatRagCache(rag=rag, **options)

    def read(self, message):
        return message.text, message.response_metadata.get("ragcache")

    def call(self, text, **options):
        return self.read(self.model.invoke(text, **options))

    async def acall(self, text, **options):
        return self.read(await self.model.ainvoke(text, **options))

    def stream(self, text, **options):
        return self.model.stream(text, **options)

    async def astream(self, text, **options):
        return self.model.astream(text, **options)


class LlamaIndexChat:
    def __init__(self, rag, **options):
        self.model = RagCacheLLM(rag=rag, **options)

    def read(self, response):
        whole = response.message.content if hasattr(response, "message") else response.text
        return whole if response.delta is None else response.delta, response.additional_kwargs.get("ragcache")

    def call(self, text, **options):
        return self.read(self.model.chat([ChatMessage(text)], **options))

    async def acall(self, text, **options):
        return self.read(await self.model.achat([ChatMessage(text)], **options))

    def stream(self, text, **options):
        return self.model.stream_chat([ChatMessage(text)], **options)

    async def astream(self, text, **options):
        return await self.model.astream_chat([ChatMessage(text)], **options)


class LlamaIndexComplete(LlamaIndexChat):
    def call(self, text, **options):
        return self.read(self.model.complete(text, **options))

    async def acall(self, text, **options):
        return self.read(await self.model.acomplete(text, **options))

    def stream(self, text, **options):
        return self.model.stream_complete(text, **options)

    async def astream(self, text, **options):
        return await self.model.astream_complete(text, **options)


@pytest.fixture(params=[LangChain, LlamaIndexChat, LlamaIndexComplete])
def connect(request):
    return request.param


@pytest.fixture(params=["call", "acall", "stream", "astream"])
def pieces(request):
    """Runs one kind of call to its end."""

    async def pieces(client, text, **options):
        match request.param:
            case "call":
                return [client.call(text, **options)]
            case "acall":
                return [await client.acall(text, **options)]
            case "stream":
                return [client.read(piece) for piece in client.stream(text, **options)]
        return [client.read(piece) async for piece in await client.astream(text, **options)]

    return pieces


class Endless:
    """A model that says one word, and then waits until it is cancelled.

    Cancel only once it has `begun` to wait: before that, the engine stops it between tokens, which it cannot see.
    """

    def __init__(self, monkeypatch, rag):
        self.begun, self.cancelled = threading.Event(), threading.Event()
        self._word = rag.engine.prompts.tokeniser.plain("tide").ids
        monkeypatch.setattr(rag.engine.backend, "generate", self._generate)

    def _generate(self, request, cancelled):
        yield from [Reuse(), *self._word]
        self.begun.set()
        if cancelled.wait(PATIENCE):
            self.cancelled.set()


async def test_the_text_and_usage_are_the_librarys(rag, connect, pieces):
    prompt = "\n\n".join([*(hit.text for hit in rag.search(QUESTION, 2)), QUESTION])
    options = FUSED | {"max_tokens": 6, "temperature": 1.0, "seed": 3}
    expected = rag.chat([{"role": "user", "content": prompt}], **options)
    found = await pieces(connect(rag, **options), prompt)
    assert "".join(text for text, _ in found) == expected.text
    [usage] = [usage for _, usage in found if usage]
    assert usage == vars(expected.usage) | {"ttft_ms": usage["ttft_ms"]}
    assert usage["reused_tokens"] > 100


async def test_stop_strings_cut_the_text_and_a_calls_own_win(rag, connect, pieces, monkeypatch):
    script(monkeypatch, rag.engine, *["One, two, three, four."] * 2)
    client = connect(rag, stop=["o, th"])
    assert "".join(text for text, _ in await pieces(client, "Count.")) == "One, tw"
    assert "".join(text for text, _ in await pieces(client, "Count.", stop=["four"])) == "One, two, three, "


async def test_a_backends_error_reaches_the_reader(rag, connect, pieces, monkeypatch):
    def failing(request, cancelled):
        yield from [Reuse(), 300, 301]
        raise BackendError("The server has gone.")

    monkeypatch.setattr(rag.engine.backend, "generate", failing)
    with pytest.raises(BackendError, match="has gone"):
        await pieces(connect(rag), "Hello.")


async def test_bad_input_is_refused(rag, connect, pieces):
    with pytest.raises(InputError, match="Unknown option 'temprature'"):
        await pieces(connect(rag), "Hello.", temprature=1)
    with pytest.raises(InputError, match="window is 4,096"):
        await pieces(connect(rag), "tide " * 30_000)


def test_a_token_arrives_while_the_model_runs_and_closing_the_stream_stops_it(rag, connect, monkeypatch):
    model, client = Endless(monkeypatch, rag), connect(rag)
    stream = client.stream("Hello.")
    assert "tide".startswith(client.read(next(stream))[0])
    assert model.begun.wait(PATIENCE)
    assert not model.cancelled.is_set()
    stream.close()
    assert model.cancelled.wait(PATIENCE)


async def test_closing_an_async_stream_stops_the_model(rag, connect, monkeypatch):
    model, client = Endless(monkeypatch, rag), connect(rag)
    async with aclosing(await client.astream("Hello.")) as stream:
        assert "tide".startswith(client.read(await anext(stream))[0])
        assert await asyncio.to_thread(model.begun.wait, PATIENCE)
        assert not model.cancelled.is_set()
    assert await asyncio.to_thread(model.cancelled.wait, PATIENCE)


@pytest.mark.parametrize("pieces", ["acall", "astream"], indirect=True)
async def test_the_loop_stays_free_and_cancelling_a_task_stops_the_model(rag, connect, pieces, monkeypatch):
    model, streams, threads = Endless(monkeypatch, rag), record(monkeypatch, rag), []
    build = rag.engine.prompts.build
    monkeypatch.setattr(rag.engine.prompts, "build", lambda *a: threads.append(threading.get_ident()) or build(*a))
    task = asyncio.create_task(pieces(connect(rag), "Hello."))
    assert await asyncio.to_thread(model.begun.wait, PATIENCE)
    assert not task.done()
    assert threads != [threading.get_ident()]
    task.cancel()
    assert await asyncio.to_thread(model.cancelled.wait, PATIENCE)
    assert len(streams) == 1


@pytest.mark.parametrize(
    ("package", "needs", "extra"),
    [("langchain_ragcache", "langchain_core", "langchain"), ("llama_index_ragcache", "llama_index", "llama-index")],
)
def test_a_missing_extra_gives_the_install_command(package, needs, extra):
    code = f"import sys; sys.modules[{needs!r}] = None; import {package}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].endswith(f"pip install 'ragcache-kv[{extra}]'")
