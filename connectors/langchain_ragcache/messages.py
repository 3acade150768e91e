"""Translates between LangChain's messages and ragcache's."""

import json
from dataclasses import asdict

from langchain_core.messages import AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk

from ragcache import Answer
from ragcache.options import Message

# Calls reach the template through `tool_calls`, and a model's reasoning is not sent back to it.
_NOT_CONTENT = ("tool_call", "invalid_tool_call", "tool_use", "function_call", "reasoning", "thinking")


def to_messages(messages: list[BaseMessage]) -> list[Message]:
    return convert_to_openai_messages([_content_only(message) for message in messages])


def text_chunk(text: str) -> ChatGenerationChunk:
    return ChatGenerationChunk(message=AIMessageChunk(content=text))


def last_chunk(answer: Answer, text: str, model: str, parallel_tool_calls: bool) -> ChatGenerationChunk:
    """Carries the tool calls and the usage."""
    usage, calls = answer.usage, answer.tool_calls if parallel_tool_calls else answer.tool_calls[:1]
    message = AIMessageChunk(
        content=text,
        chunk_position="last",
        tool_call_chunks=[
            tool_call_chunk(id=call.id, name=call.name, args=json.dumps(call.arguments), index=index)
            for index, call in enumerate(calls)
        ],
        usage_metadata={
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "input_token_details": {"cache_read": usage.reused_tokens},
        },
        response_metadata={"model_name": model, "finish_reason": answer.finish_reason, "ragcache": asdict(usage)},
    )
    return ChatGenerationChunk(message=message)


def _content_only(message: BaseMessage) -> BaseMessage:
    if isinstance(message.content, str):
        return message
    blocks = [block for block in message.content if isinstance(block, str) or block.get("type") not in _NOT_CONTENT]
    return message.model_copy(update={"content": blocks})
