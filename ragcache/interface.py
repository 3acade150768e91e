"""What a knowledge base can do, wherever it runs. Every way to get an answer derives from three streaming calls."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from ragcache.batch import answer_all
from ragcache.knowledge.records import Changes, Document, DocumentInfo, Followed, Progress, Status
from ragcache.options import Message, text_of
from ragcache.records import Answer, Hit
from ragcache.stream import Stream

Filter = Mapping[str, Any]


class Interface(ABC):
    """Shared by `RagCache` and `RemoteRagCache`. Thread-safe. `options` are the fields of `Options`."""

    @property
    @abstractmethod
    def model(self) -> str:
        """The language model's name."""

    @property
    @abstractmethod
    def context_window(self) -> int:
        """The most tokens in a prompt and its answer together."""

    @abstractmethod
    def upsert_many(self, documents: Iterable[Document], *, progress: Progress | None = None) -> Changes:
        """`upsert` in batches. `documents` is read as needed; if one is refused, some before it may be stored."""

    @abstractmethod
    def sync(
        self,
        documents: Iterable[Document] = (),
        remove: Sequence[str] = (),
        *,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Changes:
        """Upserts some documents, removes others, then computes the KV that any document lacks."""

    @abstractmethod
    def remove(self, *document_ids: str) -> int:
        """Erases documents, and the KV that nothing else refers to. Returns how many of them existed."""

    @abstractmethod
    def follow(self, *, progress: Progress | None = None) -> Followed:
        """Catches up once with what other programs did to the collection."""

    @abstractmethod
    def precompute(self, texts: Iterable[str], wait: bool = True) -> Changes:
        """Stores KV for passages that recur in prompts. With `wait=False` it returns at once and counts nothing."""

    @abstractmethod
    def forget(self, texts: Iterable[str]) -> int:
        """Undoes `precompute`. Returns how many of the texts were kept by it."""

    @abstractmethod
    def pin(self, *document_ids: str, days: float | None = None) -> int:
        """Keeps the KV of the documents' present chunks from eviction, for `days` or for good. 0 days undoes it.

        Returns how many of the documents exist.
        """

    @abstractmethod
    def expect(self, prompts: Sequence[str]) -> None:
        """Announces prompts that are about to be sent, so that a chunk which several lack is computed only once."""

    @abstractmethod
    def document(self, document_id: str) -> Document | None: ...

    @abstractmethod
    def documents(self, limit: int = 100, after: str | None = None) -> list[DocumentInfo]:
        """A page of the documents, by id. For the next page, pass the last id as `after`."""

    @abstractmethod
    def origins(self) -> dict[str, dict[str, str]]:
        """For each origin, its documents' fingerprints by id."""

    @abstractmethod
    def status(self) -> Status: ...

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

    def upsert(self, document_id: str, text: str, metadata: Mapping[str, Any] | None = None) -> Changes:
        """Adds a document or replaces it, as one step for readers. Returns once its KV is stored."""
        return self.upsert_many([Document(document_id, text, {} if metadata is None else metadata)])

    def ask(self, question: str, k: int = 8, filter: Filter | None = None, **options: Any) -> Answer:
        return self.stream_ask(question, k, filter, **options).answer

    def chat(self, messages: Sequence[Message], **options: Any) -> Answer:
        return self.stream_chat(messages, **options).answer

    def complete(self, prompt: str, **options: Any) -> Answer:
        return self.stream_complete(prompt, **options).answer

    def ask_many(
        self, questions: Iterable[str], k: int = 8, filter: Filter | None = None, **options: Any
    ) -> Iterator[Answer]:
        """`ask` for each question, several at a time. The answers come in order, as the iterator is read."""

        def expect(window: list[str]) -> None:
            self.expect(["\n\n".join(hit.text for hit in self.search(question, k, filter)) for question in window])

        return answer_all(questions, expect, lambda question: self.stream_ask(question, k, filter, **options))

    def chat_many(self, conversations: Iterable[Sequence[Message]], **options: Any) -> Iterator[Answer]:
        """`chat` for each list of messages, as `ask_many` does."""

        def expect(window: list[Sequence[Message]]) -> None:
            self.expect(list(map(text_of, window)))

        return answer_all(conversations, expect, lambda messages: self.stream_chat(messages, **options))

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
        starting.add_done_callback(_cancel_started)
        raise


def _cancel_started(starting: asyncio.Future[Stream]) -> None:
    if not starting.cancelled() and not starting.exception():
        starting.result().cancel()
