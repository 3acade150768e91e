"""What a caller gives to a generation: messages and options, checked once for every interface."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ragcache.errors import InputError

Message = dict[str, Any]
"""`role` and `content`, and whatever else the chat template reads."""

Policy = Literal["auto", "exact", "qcfuse", "prophetkv", "cacheblend", "epic", "block"]

_ROLES = {"developer": "system", "chatbot": "assistant", "model": "assistant", "function": "tool"}
"""Other vendors' names. Many chat templates silently drop a message whose role they do not know."""
_SURROGATE = re.compile("[\ud800-\udfff]")
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]


def _function_schema(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name") or not isinstance(function["name"], str):
        raise ValueError("write each tool like {'type': 'function', 'function': {'name': ..., 'parameters': ...}}")
    return {"type": "function", "function": dict(function)}


def _chosen_name(choice: Any) -> Any:
    return _function_schema(choice)["function"]["name"] if isinstance(choice, Mapping) else choice


class Options(BaseModel):
    """The keyword arguments of `ask`, `chat` and `complete`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    policy: Policy = "auto"
    ratio: float | None = Field(None, ge=0, le=1)
    """The share of stored tokens to recompute, instead of the policy's own."""
    max_tokens: int = Field(256, ge=1)
    temperature: float = Field(0, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int | None = Field(None, ge=1)
    seed: int | None = Field(None, ge=0, lt=2**63)
    stop: Annotated[
        list[_StopString], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop), Field(max_length=64)
    ] = []
    tools: list[Annotated[dict[str, Any], BeforeValidator(_function_schema)]] | None = None
    """Function schemas, for the chat template. The model's calls come back as `Answer.tool_calls`."""
    tool_choice: Annotated[str, BeforeValidator(_chosen_name)] = "auto"
    """`auto`, `none`, `required` or a tool's name, which may be given as OpenAI writes it."""
    question: str | None = None
    """The words of the prompt that state the question. Left out, they are taken from the last user message."""
    prefix_cache: bool = True
    """False neither reads nor fills the exact prefix cache, which makes `exact` a true full prefill."""

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools or []]

    @field_validator("tool_choice")
    @classmethod
    def _among_the_tools(cls, choice: str, info: ValidationInfo) -> str:
        names = [tool["function"]["name"] for tool in info.data.get("tools") or []]
        if choice not in (allowed := ["auto", "none", *(["required", *names] if names else [])]):
            raise ValueError(f"with these tools use one of {', '.join(allowed)}")
        return choice

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """None stands for the default. Raises InputError."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = problem["loc"][0]
            if problem["type"] == "extra_forbidden":
                raise InputError(f"Unknown option {name!r}. Use one of {', '.join(cls.model_fields)}.") from None
            raise InputError(f"Bad {name} {problem['input']!r:.60}. {problem['msg']}.") from None


def clean_text(text: str) -> str:
    """Replaces lone surrogates, which no tokenizer accepts. The length stays."""
    return _SURROGATE.sub("\ufffd", text)


def clean_messages(messages: Sequence[Message]) -> list[Message]:
    """Copies with `content` as one string. Raises InputError."""
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("There are no messages. Pass a list like [{'role': 'user', 'content': '...'}].")
    cleaned = []
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError("A message has no role. Write each like {'role': 'user', 'content': '...'}.")
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise InputError("A message holds something other than text. Remove its images, audio and files.")
        role = _ROLES.get(message["role"], message["role"])
        cleaned.append({**message, "role": role, "content": clean_text("".join(map(str, texts)))})
        if calls := message.get("tool_calls"):
            cleaned[-1]["tool_calls"] = _clean_calls(calls)
    return cleaned


def text_of(prompt: Sequence[Message] | str) -> str:
    """All that a prompt's messages say. Raises InputError."""
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in clean_messages(prompt))


def _clean_calls(calls: Any) -> list[dict[str, Any]]:
    """Templates expect arguments as a dict, and OpenAI's clients send them as JSON."""
    try:
        cleaned = []
        for call in calls:
            name, given = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(given) if isinstance(given, str) else given
            cleaned.append({**call, "function": {"name": name, "arguments": arguments}})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError("Write each of tool_calls like {'function': {'name': '...', 'arguments': {...}}}.") from None
    return cleaned
