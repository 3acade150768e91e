"""Runs many prompts, a bounded number at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from ragcache.errors import InputError, RagCacheError
from ragcache.records import Answer
from ragcache.stream import Stream

WINDOW = 64
"""How many prompts are searched together for the chunks that they share."""
IN_FLIGHT = 32


def answer_all[T](
    items: Iterable[T], expect: Callable[[list[T]], None], start: Callable[[T], Stream]
) -> Iterator[Answer]:
    """Answers in order. An item that is refused raises after the answers before it; leaving the loop stops the rest."""
    running: deque[Stream] = deque()
    remaining, refusal = iter(items), None
    try:
        while not refusal and (window := list(islice(remaining, WINDOW))):
            with suppress(InputError):  # `start` refuses the item in its turn
                expect(window)
            for item in window:
                while running and (len(running) >= IN_FLIGHT or running[0].done):
                    yield running.popleft().answer
                try:
                    running.append(start(item))
                except RagCacheError as error:
                    refusal = error
                    break
        while running:
            yield running.popleft().answer
        if refusal:
            raise refusal
    finally:
        for stream in running:
            stream.cancel()
