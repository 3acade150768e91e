"""The ways to get an answer, each derived once from three streaming calls."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from ragcache.options import Message
from ragcache.records import Answer, Hit
from ragcache.stream import Stream

Filter = Mapping[str, Any]


class Interface(ABC):
    """`options` are the fields of `ragcache.options.Options`."""

    @abstractmethod
    def search(self, question: str, k: int = 8, filter: Filter | None = None) -> list[Hit]:
        """The `k` chunks nearest to the question, best first."""

    @abstractmethod
    def stream_ask(self, question: str, k: int = 8, filter: Filter | None = None, **options: Any) -> Stream:
        """Answers a question from the chunks that `search` finds."""

    @abstractmethod
    def stream_chat(self, messages: Sequence[Message], **options: Any) -> Stream:
        """Replies to messages, reusing the KV of every stored chunk that they contain."""

    @abstractmethod
    def stream_complete(self, prompt: str, **options: Any) -> Stream:
        """Continues a raw prompt, to which no chat template is applied."""

    @abstractmethod
    def close(self) -> None: ...

    def ask(self, question: str, k: int = 8, filter: Filter | None = None, **options: Any) -> Answer:
        return self.stream_ask(question, k, filter, **options).answer

    def chat(self, messages: Sequence[Message], **options: Any) -> Answer:
        return self.stream_chat(messages, **options).answer

    def complete(self, prompt: str, **options: Any) -> Answer:
        return self.stream_complete(prompt, **options).answer

    async def asearch(self, question: str, k: int = 8, filter: Filter | None = None) -> list[Hit]:
        return await asyncio.to_thread(self.search, question, k, filter)

    async def astream_ask(self, question: str, k: int = 8, filter: Filter | None = None, **options: Any) -> Stream:
        return await _start(lambda: self.stream_ask(question, k, filter, **options))

    async def astream_chat(self, messages: Sequence[Message], **options: Any) -> Stream:
        return await _start(lambda: self.stream_chat(messages, **options))

    async def astream_complete(self, prompt: str, **options: Any) -> Stream:
        return await _start(lambda: self.stream_complete(prompt, **options))

    async def aask(self, question: str, k: int = 8, filter: Filter | None = None, **options: Any) -> Answer:
        return await (await self.astream_ask(question, k, filter, **options)).aanswer()

    async def achat(self, messages: Sequence[Message], **options: Any) -> Answer:
        return await (await self.astream_chat(messages, **options)).aanswer()

    async def acomplete(self, prompt: str, **options: Any) -> Answer:
        return await (await self.astream_complete(prompt, **options)).aanswer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


async def _start(begin: Callable[[], Stream]) -> Stream:
    """Starts a stream off the event loop. If the caller is cancelled meanwhile, so is the stream."""
    starting = asyncio.ensure_future(asyncio.to_thread(begin))
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        starting.add_done_callback(lambda task: task.cancelled() or task.exception() or task.result().cancel())
        raise
