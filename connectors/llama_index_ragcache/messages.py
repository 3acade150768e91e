"""Translates between LlamaIndex's messages and ragcache's."""

from collections.abc import Sequence
from dataclasses import asdict

from llama_index.core.base.llms.types import (
    CachePoint,
    ChatMessage,
    ChatResponse,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)

from ragcache import Answer, InputError
from ragcache.options import Message


def to_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    return [_to_message(message) for message in messages]


def response(answer: Answer, parallel_tool_calls: bool, delta: str | None = None) -> ChatResponse:
    """LlamaIndex reads tool calls from a message's blocks in some places, and from its keywords in others."""
    calls = answer.tool_calls if parallel_tool_calls else answer.tool_calls[:1]
    blocks = [ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments) for call in calls]
    message = ChatMessage(
        role="assistant",
        blocks=[TextBlock(text=answer.text), *blocks],
        additional_kwargs={"tool_calls": [call.as_dict() for call in calls]} if calls else {},
    )
    usage = asdict(answer.usage)
    raw = {"usage": usage, "finish_reason": answer.finish_reason}
    return ChatResponse(message=message, delta=delta, raw=raw, additional_kwargs={"ragcache": usage})


def partial_response(text: str, delta: str) -> ChatResponse:
    return ChatResponse(message=ChatMessage(role="assistant", content=text), delta=delta)


def _to_message(message: ChatMessage) -> Message:
    calls = []
    for block in message.blocks:
        if isinstance(block, ToolCallBlock):
            function = {"name": block.tool_name, "arguments": block.tool_kwargs}
            calls.append({"id": block.tool_call_id, "type": "function", "function": function})
        elif not isinstance(block, TextBlock | ThinkingBlock | CachePoint):
            raise InputError(f"The model reads only text: remove the message's {block.block_type} block.")
    extra = {
        key: value for key in ("name", "tool_call_id", "tool_calls") if (value := message.additional_kwargs.get(key))
    }
    return {
        "role": message.role.value,
        "content": message.content or "",
        **extra,
        **({"tool_calls": calls} if calls else {}),
    }
