"""`ChatRagCache`: LangChain's chat model interface over a knowledge base."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableGenerator
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, ConfigDict, Field, model_validator

from langchain_ragcache.messages import last_chunk, text_chunk, to_messages
from ragcache import InputError, RagCacheError
from ragcache.interface import Interface
from ragcache.options import Options

_TOOL_CHOICES: dict[object, str] = {"any": "required", True: "required", False: "auto"}


class ChatRagCache(BaseChatModel, Options):
    """A chat model that reuses the KV of every chunk of `rag` that its messages contain.

    The fields of `Options`, such as `max_tokens` and `policy`, may be given here or with a call.
    `response_metadata["ragcache"]` says what was reused.
    """

    model_config = ConfigDict(extra="ignore", frozen=False)

    rag: Interface = Field(exclude=True)
    streaming: bool = False
    """Whether `invoke` also hands each token to the callbacks."""

    @model_validator(mode="before")
    @classmethod
    def _known_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if unknown := sorted(arguments.keys() - cls.model_fields.keys()):
            warnings.warn(f"ChatRagCache ignores {', '.join(unknown)}.", stacklevel=4)
        return {name: value for name, value in arguments.items() if value is not None}

    @property
    def model_name(self) -> str:
        return self.rag.model

    def batch(self, inputs: list[LanguageModelInput], *args: Any, **kwargs: Any) -> list[AIMessage]:
        """A chunk that several inputs lack has its KV computed once, ahead of them."""
        self._expect(inputs)
        return super().batch(inputs, *args, **kwargs)

    async def abatch(self, inputs: list[LanguageModelInput], *args: Any, **kwargs: Any) -> list[AIMessage]:
        await asyncio.to_thread(self._expect, inputs)
        return await super().abatch(inputs, *args, **kwargs)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """`tool_choice` is `auto`, `none`, `any` or a tool's name. The chat template must list tools."""
        choice = tool_choice if isinstance(tool_choice, dict) else _TOOL_CHOICES.get(tool_choice, tool_choice)
        schemas = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        return self.bind(tools=schemas, tool_choice=choice, **kwargs)

    def with_structured_output(
        self, schema: dict[str, Any] | type, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, dict[str, Any] | BaseModel]:
        """Has the model call the schema as a tool. A reply that cannot be read raises `OutputParserException`."""
        chain = super().with_structured_output(schema, include_raw=include_raw, **kwargs)
        return chain if include_raw else chain | RunnableGenerator(_present, _apresent)

    @property
    def _llm_type(self) -> str:
        return "ragcache"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model_name": self.model_name, **self._options(None)}

    def _resolve_model_profile(self) -> ModelProfile:
        return {"max_input_tokens": self.rag.context_window, "text_inputs": True, "text_outputs": True}

    def _expect(self, inputs: list[LanguageModelInput]) -> None:
        with suppress(ValueError, RagCacheError):  # the call that it concerns raises it, or returns it if so asked
            self.rag.expect([self._convert_input(prompt).to_string() for prompt in inputs])

    def _options(self, stop: list[str] | None, model: str | None = None, **given: Any) -> dict[str, Any]:
        if model not in (None, self.model_name):
            raise InputError(f"The stored KV is that of {self.model_name}: for {model}, open another knowledge base.")
        own = {name: getattr(self, name) for name in Options.model_fields if name in self.model_fields_set}
        given |= {"stop": stop, "stream": None}
        return own | {name: value for name, value in given.items() if value is not None}

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        parallel_tool_calls: bool = True,
        **kwargs: Any,
    ) -> ChatResult:
        answer = self.rag.chat(to_messages(messages), **self._options(stop, **kwargs))
        return generate_from_stream(iter([last_chunk(answer, answer.text, self.model_name, parallel_tool_calls)]))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        parallel_tool_calls: bool = True,
        **kwargs: Any,
    ) -> ChatResult:
        answer = await self.rag.achat(to_messages(messages), **self._options(stop, **kwargs))
        return generate_from_stream(iter([last_chunk(answer, answer.text, self.model_name, parallel_tool_calls)]))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        parallel_tool_calls: bool = True,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        with self.rag.stream_chat(to_messages(messages), **self._options(stop, **kwargs)) as stream:
            yield from map(text_chunk, stream)
        yield last_chunk(stream.answer, "", self.model_name, parallel_tool_calls)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        parallel_tool_calls: bool = True,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        with await self.rag.astream_chat(to_messages(messages), **self._options(stop, **kwargs)) as stream:
            async for text in stream:
                yield text_chunk(text)
        yield last_chunk(stream.answer, "", self.model_name, parallel_tool_calls)


def _present(values: Iterator[Any]) -> Iterator[Any]:
    yield _last(list(values))


async def _apresent(values: AsyncIterator[Any]) -> AsyncIterator[Any]:
    yield _last([value async for value in values])


def _last(values: list[Any]) -> Any:
    if not values or values[-1] is None:
        raise OutputParserException("The model wrote no readable output: raise max_tokens, or use a larger model.")
    return values[-1]
