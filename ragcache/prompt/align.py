"""Lines a stored chunk's tokens up with a prompt's."""

from bisect import bisect_left
from typing import NamedTuple

from ragcache.prompt.tokens import Tokens


class Alignment(NamedTuple):
    """`prompt.ids[start:end]` equals `chunk.ids[offset:]` as far as it goes."""

    start: int
    end: int
    offset: int


def align(prompt: Tokens, chunk: Tokens, at: int, free: range) -> Alignment | None:
    """The run of tokens, within `free`, that a prompt shares with the chunk whose text begins at character `at`.

    The two differ only at the seams, where the chunk's text merges with its neighbours', so the run grows outwards
    from the middle.
    """
    if not chunk.ids:
        return None
    middle = chunk.starts[len(chunk.ids) // 2]
    start = end = bisect_left(prompt.starts, at + middle)
    shift = start - bisect_left(chunk.starts, middle)

    def shared(position: int) -> bool:
        inside = position in free and 0 <= position - shift < len(chunk.ids)
        return inside and prompt.ids[position] == chunk.ids[position - shift]

    while shared(end):
        end += 1
    while shared(start - 1):
        start -= 1
    return Alignment(start, end, start - shift) if start < end else None
