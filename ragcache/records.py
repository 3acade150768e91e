"""What calls return."""

from dataclasses import dataclass, field
from typing import Any, Literal

Origin = Literal["reused", "recomputed", "fresh"]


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
    """The policy that ran, which for `auto` is the one that it chose."""
    note: str | None = None
    """Why less was reused than was asked for."""


@dataclass(frozen=True)
class Segment:
    """A stretch of the prompt whose tokens share an origin."""

    origin: Origin
    tokens: int
    text: str


@dataclass(frozen=True)
class Answer:
    """A finished reply."""

    text: str
    usage: Usage
    finish_reason: Literal["stop", "length", "cancelled"]
    sources: list[Hit] = field(default_factory=list)
    prompt: list[Segment] = field(default_factory=list, repr=False)
