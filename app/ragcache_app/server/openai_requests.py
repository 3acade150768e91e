"""OpenAI's request bodies, and how they map to ragcache's options.

A field that would change the reply's shape, and cannot be honoured, is refused. Unknown fields are ignored.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from ragcache.options import Message, Policy


class Fusion(BaseModel, extra="forbid"):
    """ragcache's own options. OpenAI's clients send them with `extra_body={"ragcache": {...}}`."""

    policy: Policy | None = None
    ratio: float | None = None
    question: str | None = None
    prefix_cache: bool | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TextFormat(BaseModel):
    type: Literal["text"]


class CommonRequest(BaseModel):
    default_max_tokens: ClassVar[int] = 1024

    model: str | None = Field(None, description="Any name will do: the knowledge base's own model answers.")
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    ragcache: Fusion | None = None

    def options(self) -> dict[str, Any]:
        return {
            "max_tokens": self.default_max_tokens if self.max_tokens is None else self.max_tokens,
            "temperature": 0 if self.top_p == 0 else self.temperature,
            "top_p": self.top_p or None,
            "top_k": self.top_k,
            "seed": self.seed and self.seed % 2**63,
            "stop": self.stop or None,
            **dict(self.ragcache or {}),
        }


class ChatRequest(CommonRequest):
    model_config = {"json_schema_extra": {"examples": [{"messages": [{"role": "user", "content": "Hello."}]}]}}

    messages: list[Message]
    max_completion_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: TextFormat | None = None
    logprobs: Literal[False] | None = None
    functions: None = Field(None, description="Use `tools`.")

    def options(self) -> dict[str, Any]:
        newer = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return super().options() | newer | {"tools": self.tools, "tool_choice": self.tool_choice}


class CompletionRequest(CommonRequest):
    default_max_tokens = 256
    model_config = {"json_schema_extra": {"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]}}

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    logprobs: None = None
    suffix: Literal[""] | None = None
