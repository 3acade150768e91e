"""Compares texts or tokens."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq


def shared_length[T](first: Iterable[T], second: Iterable[T]) -> int:
    """How many items both begin with."""
    return sum(takewhile(bool, map(eq, first, second)))
