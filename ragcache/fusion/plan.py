"""What a fusion is asked to do, and what it reports. Plain data that travels to a remote backend."""

from collections.abc import Sequence
from dataclasses import dataclass

from ragcache.store.keys import Key


@dataclass(frozen=True)
class Span:
    """Claims that `prompt[start:end]` are the tokens of the entry `key` from `offset` on."""

    key: Key
    start: int
    end: int
    offset: int


@dataclass(frozen=True)
class Recipe:
    """How the tokens to recompute are chosen."""

    selector: str
    ratio: float | None = None
    """The share of placed tokens to recompute. None leaves it to the selector."""
    layers: tuple[int, ...] = ()
    """The critical layers, for a selector that uses them. Empty means the middle one."""
    smoothing: int = 0
    """Each score becomes the mean over this many neighbours on either side."""


@dataclass(frozen=True)
class Plan:
    """Spans are in order, do not overlap, and leave the prompt's last token free."""

    spans: Sequence[Span]
    question: Sequence[int]
    """The tokens whose attention shows what matters."""
    recipe: Recipe


@dataclass(frozen=True)
class Framing:
    """The tokens around a chunk while its KV is computed."""

    lead_in: tuple[int, ...]
    instruction: tuple[int, ...]
    """Follows the chunk. Its attention picks the anchors; it cannot change the chunk's KV."""


@dataclass(frozen=True)
class Reuse:
    """Where a prompt's KV came from. Positions that are not named were computed fresh."""

    prefix: int = 0
    """Leading tokens that came from an exact prefix cache."""
    placed: Sequence[tuple[int, int]] = ()
    """Token ranges that came from stored chunks."""
    recomputed: Sequence[int] = ()
    """Positions within `placed` that were computed again."""
    missing: Sequence[str] = ()
    """Ids of the spans that had no usable entry."""
    fallback: str | None = None
    """Why the plan was given up for an exact prefill."""
