"""What the engine needs from a backend. A backend serves one tenant."""

import threading
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ragcache.fusion.plan import Framing, Plan, Recipe, Reuse
from ragcache.options import Options
from ragcache.store.keys import Key

if TYPE_CHECKING:
    from ragcache.checkpoint import Checkpoint


@dataclass(frozen=True)
class Identity:
    """The model as the backend runs it."""

    weights: str
    fingerprint: str
    """Covers all that decides a token's KV: weights, configuration, tokenizer and dtype."""
    number_bytes: int
    window: int
    batch_tokens: int
    """How many tokens one `encode` call should take."""


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    plan: Plan | None
    """None asks for an exact prefill."""
    options: Options
    """`max_tokens` fits the window. Stop strings are the engine's job."""
    inspect: Callable[[Any], None] | None = None
    """The embedded backend calls this with its `Decoding` at the end, on the model's thread, for measurements."""


class Backend(Protocol):
    """Thread-safe. `held`, `drop`, `room` and `figures` load no model."""

    executor: Executor
    """Where `generate` is to be iterated."""

    @property
    def checkpoint(self) -> "Checkpoint": ...

    @property
    def identity(self) -> Identity: ...

    def warm_up(self, recipe: Recipe | None) -> None:
        """Does now what the first request with `recipe` would otherwise wait for."""

    def lacking(self, keys: Sequence[Key]) -> list[Key]: ...

    def encode(self, framing: Framing, chunks: Mapping[str, Sequence[int]]) -> None:
        """Computes and stores the KV of tokens, given by span id."""

    def publish(self, keys: Sequence[Key]) -> None:
        """Waits, within bounds, until every worker can use the entries that were just encoded."""

    def generate(self, request: Request, cancelled: threading.Event) -> Generator[Reuse | int, None, None]:
        """Yields a `Reuse`, then tokens, the last being an end token unless `max_tokens` ran out. Closing it stops."""

    def held(self) -> dict[str, int]:
        """Bytes stored for each span id."""

    def drop(self, spans: Collection[str]) -> None:
        """Erases spans from every tier, and makes the tenant's exact prefixes unreachable."""

    def pin(self, spans: Collection[str], until: float) -> None:
        """Keeps the spans' entries from being evicted before that time."""

    def room(self) -> int: ...

    def figures(self) -> dict[str, dict[str, int]]: ...

    def close(self) -> None: ...
