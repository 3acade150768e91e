"""Searching and answering, with ragcache's own options and records."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from ragcache.options import Message, Options
from ragcache.records import Answer, Hit
from ragcache.stream import Stream
from ragcache_app.server.events import STREAMS, AnswerResponse, Events
from ragcache_app.server.state import Meter, Rag

router = APIRouter(prefix="/v1", tags=["Answers"])


class Search(BaseModel, extra="forbid"):
    question: str = Field(examples=["How many days of paid leave do deck crew get?"])
    k: int = Field(8, description="How many chunks to retrieve.")
    filter: dict[str, Any] | None = Field(None, description='Metadata to match, such as `{"team": "hr"}`.')


class Generation(Options):
    stream: bool = Field(False, description="Send `{sources}`, a `{text}` for each piece, then `{answer}`.")

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude={"stream"}, exclude_unset=True)


class Ask(Search, Generation):
    model_config = {"json_schema_extra": {"examples": [{"question": "Where do stranded passengers sleep?"}]}}


class Chat(Generation):
    messages: list[Message] = Field(examples=[[{"role": "user", "content": "Hello."}]])


class Complete(Generation):
    prompt: str


@router.post("/search")
def search(body: Search, rag: Rag) -> list[Hit]:
    """The chunks nearest to a question, best first."""
    return rag.search(body.question, body.k, body.filter)


@router.post("/ask", response_model=Answer, responses=STREAMS)
async def ask(body: Ask, rag: Rag, metrics: Meter) -> Response:
    """Answer a question from the knowledge base, with its sources and a map of the prompt."""
    return _respond(await rag.astream_ask(**body.arguments()), body, metrics)


@router.post("/chat", response_model=Answer, responses=STREAMS)
async def chat(body: Chat, rag: Rag, metrics: Meter) -> Response:
    """Reply to messages, reusing the KV of every stored chunk that they contain."""
    return _respond(await rag.astream_chat(**body.arguments()), body, metrics)


@router.post("/complete", response_model=Answer, responses=STREAMS)
async def complete(body: Complete, rag: Rag, metrics: Meter) -> Response:
    """Continue a raw prompt."""
    return _respond(await rag.astream_complete(**body.arguments()), body, metrics)


def _respond(stream: Stream, body: Generation, metrics: Meter) -> Response:
    return AnswerResponse(stream, metrics, _events(stream) if body.stream else None, lambda answer: answer)


async def _events(stream: Stream) -> Events:
    yield {"sources": stream.sources}
    async for piece in stream:
        yield {"text": piece}
    yield {"answer": stream.answer}
