"""Lines a stored chunk's tokens up with a prompt's."""

from bisect import bisect_left
from typing import NamedTuple

from ragcache.prompt.tokens import Tokens
from ragcache.sequences import shared_length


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
    here, own = bisect_left(prompt.starts, at + middle), bisect_left(chunk.starts, middle)
    if not free.start <= here <= free.stop:
        return None
    before = shared_length(prompt.ids[max(free.start, here - own) : here][::-1], chunk.ids[:own][::-1])
    after = shared_length(prompt.ids[here : min(free.stop, here + len(chunk.ids))], chunk.ids[own:])
    return Alignment(here - before, here + after, own - before) if before or after else None
