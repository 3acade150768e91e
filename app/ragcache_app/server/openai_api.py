"""OpenAI's API. Stored chunks are recognised wherever they stand in a request."""

import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Response

from ragcache.records import Answer, ToolCall
from ragcache.stream import Stream
from ragcache_app.server.events import STREAMS, AnswerResponse, Events
from ragcache_app.server.openai_requests import ChatRequest, CommonRequest, CompletionRequest
from ragcache_app.server.state import Meter, Rag

Json = dict[str, Any]

router = APIRouter(prefix="/v1", tags=["OpenAI"])


@dataclass(frozen=True)
class Shape:
    """What tells a chat completion from a text completion. The functions give a choice's own fields."""

    id_prefix: str
    object: str
    chunk_object: str
    whole: Callable[[Answer], Json]
    opening: list[Json]
    piece: Callable[[str], Json]
    ending: Callable[[Answer], Json]


@router.get("/models")
def list_models(rag: Rag) -> Json:
    return {"object": "list", "data": [retrieve_model(rag.model, rag)]}


@router.get("/models/{name:path}")
def retrieve_model(name: str, rag: Rag) -> Json:
    """The model that answers to this name, which is the same for all names."""
    return {
        "id": rag.model,
        "object": "model",
        "created": 0,
        "owned_by": "ragcache",
        "max_model_len": rag.context_window,
    }


@router.post("/chat/completions", responses=STREAMS)
async def chat_completions(body: ChatRequest, rag: Rag, metrics: Meter) -> Response:
    """`usage.prompt_tokens_details.cached_tokens` counts the reused tokens, and `ragcache` gives the rest."""

    def calls(answer: Answer) -> Json:
        made = answer.tool_calls[: 1 if body.parallel_tool_calls is False else None]
        return {"tool_calls": [_call(index, call) for index, call in enumerate(made)]} if made else {}

    def message(answer: Answer) -> Json:
        content = answer.text or (None if answer.tool_calls else "")
        return {"message": {"role": "assistant", "content": content, **calls(answer)}}

    shape = Shape(
        *("chatcmpl", "chat.completion", "chat.completion.chunk"),
        whole=message,
        opening=[{"delta": {"role": "assistant", "content": ""}}],
        piece=lambda text: {"delta": {"content": text}},
        ending=lambda answer: {"delta": calls(answer)},
    )
    return _respond(await rag.astream_chat(body.messages, **body.options()), body, shape, rag, metrics)


@router.post("/completions", responses=STREAMS)
async def completions(body: CompletionRequest, rag: Rag, metrics: Meter) -> Response:
    """Continue a raw prompt."""
    shape = Shape(
        *("cmpl", "text_completion", "text_completion"),
        whole=lambda answer: {"text": answer.text},
        opening=[],
        piece=lambda text: {"text": text},
        ending=lambda answer: {"text": ""},
    )
    return _respond(await rag.astream_complete("".join(body.prompt), **body.options()), body, shape, rag, metrics)


def _respond(stream: Stream, body: CommonRequest, shape: Shape, rag: Rag, metrics: Meter) -> Response:
    head = {
        "id": f"{shape.id_prefix}-{secrets.token_hex(12)}",
        "object": shape.chunk_object if body.stream else shape.object,
        "created": int(time.time()),
        "model": rag.model,
    }

    def reply(fields: Json, finished: Answer | None = None) -> Json:
        choice = {"index": 0, **fields, "logprobs": None, "finish_reason": finished and finished.finish_reason}
        return head | {"choices": [choice]} | ({"ragcache": finished.usage} if finished else {})

    async def events() -> Events:
        for fields in shape.opening:
            yield reply(fields)
        async for text in stream:
            yield reply(shape.piece(text))
        yield reply(shape.ending(stream.answer), stream.answer)
        if body.stream_options and body.stream_options.include_usage:
            yield head | {"choices": []} | _usage(stream.answer)
        yield "[DONE]"

    def whole(answer: Answer) -> Json:
        return reply(shape.whole(answer), answer) | _usage(answer)

    return AnswerResponse(stream, metrics, events() if body.stream else None, whole)


def _call(index: int, call: ToolCall) -> Json:
    return call.as_dict() | {"index": index, "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}


def _usage(answer: Answer) -> Json:
    usage = answer.usage
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.reused_tokens},
    }
    return {"usage": counts, "ragcache": usage}
