"""What calls return."""

from dataclasses import dataclass, field
from typing import Any, Literal

Origin = Literal["reused", "recomputed", "fresh"]
FinishReason = Literal["stop", "length", "cancelled", "tool_calls"]


@dataclass(frozen=True)
class Hit:
    """A retrieved chunk."""

    document_id: str
    chunk_id: str
    text: str
    score: float
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    """Where a prompt's KV came from: `prompt_tokens` is the sum of the next three counts."""

    prompt_tokens: int
    reused_tokens: int
    recomputed_tokens: int
    fresh_tokens: int
    completion_tokens: int
    ttft_ms: float
    """From the call to the first token. Retrieval, tokenising, queueing, loading and probing count."""
    policy: str
    """The policy that was asked for, or `exact` if nothing was fused."""
    note: str | None = None
    """Why less was reused than was asked for."""


@dataclass(frozen=True)
class Segment:
    """A stretch of the prompt whose tokens share an origin."""

    origin: Origin
    tokens: int
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks the caller to run."""

    id: str
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """The call as it stands under `tool_calls` in an assistant message."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Answer:
    """A finished reply."""

    text: str
    usage: Usage
    finish_reason: FinishReason
    sources: list[Hit] = field(default_factory=list)
    prompt: list[Segment] = field(default_factory=list, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
