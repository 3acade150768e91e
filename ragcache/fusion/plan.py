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
    """How stored KV is corrected, and how the tokens to recompute are chosen."""

    selector: str
    ratio: float | None = None
    """The share of placed tokens to recompute. None leaves it to the selector."""
    layers: tuple[int, ...] = ()
    """The critical layers, for a selector that uses them. Empty means the middle one."""
    drift: str | None = None
    """The rates that correct stored KV for its position: [layers, 2, heads, terms, dim] in float16, as base64."""
    anchors: bool = False
    """Whether KV that is not in memory is probed through its anchors, which is sooner but may choose other tokens."""
    int8: bool = False
    """Whether the probe and the repaired tokens are multiplied in int8, on hardware where that is sooner."""

    @property
    def first_layers(self) -> tuple[int, ...]:
        """Those to load before the rest. Without anchors, every pass reads the layers in order."""
        return self.layers if self.anchors else ()


@dataclass(frozen=True)
class Plan:
    """Spans are in order, do not overlap, and leave the prompt's last token free."""

    spans: Sequence[Span]
    question: Sequence[int]
    """The tokens whose attention shows what matters."""
    recipe: Recipe
    sentences: Sequence[int] = ()
    """The positions at which a sentence or a line begins."""

    @property
    def stored_tokens(self) -> int:
        return sum(span.end - span.start for span in self.spans)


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
