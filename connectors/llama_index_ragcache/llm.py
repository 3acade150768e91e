"""`RagCacheLLM`: LlamaIndex's LLM interface over a knowledge base."""

from collections.abc import Sequence
from typing import Any

from llama_index.core.base.llms.generic_utils import (
    astream_chat_response_to_completion_response,
    chat_response_to_completion_response,
    stream_chat_response_to_completion_response,
)
from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
    CompletionResponse,
    CompletionResponseAsyncGen,
    CompletionResponseGen,
    LLMMetadata,
    ToolCallBlock,
)
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.tools import BaseTool
from pydantic import ConfigDict, Field

from llama_index_ragcache.messages import partial_response, response, to_messages
from ragcache.interface import Interface
from ragcache.options import Message, Options
from ragcache.stream import Stream

_Prompt = list[Message] | str
"""Messages for the chat template, or raw text."""


class RagCacheLLM(FunctionCallingLLM, Options):
    """An LLM that reuses the KV of every chunk of `rag` that its prompts contain.

    The fields of `Options`, such as `max_tokens` and `policy`, may be given here or with a call.
    A response's `additional_kwargs["ragcache"]` says what was reused.
    """

    model_config = ConfigDict(frozen=False)

    rag: Interface = Field(exclude=True)
    context_window: int = Field(gt=0)
    """How far LlamaIndex fills a prompt. Left out: the model's whole window."""
    is_chat_model: bool = True
    """False has LlamaIndex send raw prompts, for a model without a chat template."""
    is_function_calling_model: bool = True
    """False has LlamaIndex prompt for JSON and use ReAct, for a chat template without tools."""

    def __init__(self, rag: Interface, **fields: Any) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        super().__init__(rag=rag, **{"context_window": rag.context_window} | given)

    @classmethod
    def class_name(cls) -> str:
        return "RagCacheLLM"

    @property
    def metadata(self) -> LLMMetadata:
        return LLMMetadata(
            context_window=self.context_window,
            num_output=self.max_tokens,
            is_chat_model=self.is_chat_model,
            is_function_calling_model=self.is_function_calling_model,
            model_name=self.rag.model,
        )

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return self._reply(to_messages(messages), **kwargs)

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return await self._areply(to_messages(messages), **kwargs)

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        return self._replies(to_messages(messages), **kwargs)

    @llm_chat_callback()
    async def astream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseAsyncGen:
        return self._areplies(to_messages(messages), **kwargs)

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        """The prompt goes through the chat template as a user's message, unless it is `formatted`."""
        return chat_response_to_completion_response(self._reply(self._source(prompt, formatted), **kwargs))

    @llm_completion_callback()
    async def acomplete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        return chat_response_to_completion_response(await self._areply(self._source(prompt, formatted), **kwargs))

    @llm_completion_callback()
    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponseGen:
        return stream_chat_response_to_completion_response(self._replies(self._source(prompt, formatted), **kwargs))

    @llm_completion_callback()
    async def astream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponseAsyncGen:
        return astream_chat_response_to_completion_response(self._areplies(self._source(prompt, formatted), **kwargs))

    def chat_many(self, conversations: Sequence[Sequence[ChatMessage]], **kwargs: Any) -> list[ChatResponse]:
        """LlamaIndex has no batch call. In this one, a chunk that several conversations lack is computed once."""
        answers = self.rag.chat_many(map(to_messages, conversations), **self._options(kwargs))
        return [response(answer, True) for answer in answers]

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        calls = [
            ToolSelection(tool_id=block.tool_call_id, tool_name=block.tool_name, tool_kwargs=block.tool_kwargs)
            for block in response.message.blocks
            if isinstance(block, ToolCallBlock)
        ]
        if error_on_no_tool_call and not calls:
            raise ValueError(f"The model called no tool. It wrote {response.message.content!r:.200}.")
        return calls

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        asked = ChatMessage(user_msg) if isinstance(user_msg, str) else user_msg
        return kwargs | {
            "messages": [*(chat_history or []), *([asked] if asked else [])],
            "tools": [tool.metadata.to_openai_tool(skip_length_check=True) for tool in tools],
            "tool_choice": kwargs.get("tool_choice") or ("required" if tool_required else None),
            "parallel_tool_calls": allow_parallel_tool_calls,
        }

    def _source(self, prompt: str, formatted: bool) -> _Prompt:
        return [{"role": "user", "content": prompt}] if self.is_chat_model and not formatted else prompt

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        own = [(name, getattr(self, name)) for name in self.model_fields_set & Options.model_fields.keys()]
        return {name: value for name, value in (*own, *given.items()) if value is not None}

    def _start(self, prompt: _Prompt, given: dict[str, Any]) -> Stream:
        if isinstance(prompt, str):
            return self.rag.stream_complete(prompt, **self._options(given))
        return self.rag.stream_chat(prompt, **self._options(given))

    async def _astart(self, prompt: _Prompt, given: dict[str, Any]) -> Stream:
        if isinstance(prompt, str):
            return await self.rag.astream_complete(prompt, **self._options(given))
        return await self.rag.astream_chat(prompt, **self._options(given))

    def _reply(self, prompt: _Prompt, parallel_tool_calls: bool = True, **given: Any) -> ChatResponse:
        return response(self._start(prompt, given).answer, parallel_tool_calls)

    async def _areply(self, prompt: _Prompt, parallel_tool_calls: bool = True, **given: Any) -> ChatResponse:
        stream = await self._astart(prompt, given)
        return response(await stream.aanswer(), parallel_tool_calls)

    def _replies(self, prompt: _Prompt, parallel_tool_calls: bool = True, **given: Any) -> ChatResponseGen:
        """Starts at the first read, so that a stream which is dropped unread costs nothing."""
        text = ""
        with self._start(prompt, given) as stream:
            for delta in stream:
                yield partial_response(text := text + delta, delta)
        yield response(stream.answer, parallel_tool_calls, delta="")

    async def _areplies(self, prompt: _Prompt, parallel_tool_calls: bool = True, **given: Any) -> ChatResponseAsyncGen:
        text = ""
        with await self._astart(prompt, given) as stream:
            async for delta in stream:
                yield partial_response(text := text + delta, delta)
        yield response(stream.answer, parallel_tool_calls, delta="")
