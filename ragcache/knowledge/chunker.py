"""Cuts text into chunks so that an edit changes few of them, since every changed chunk costs a prefill.

A span that is too long is cut at its strongest boundary. Among equals, a hash of the text after the boundary decides.
So a cut depends on the text around it, and not on how much text comes before.
"""

import re
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from zlib import crc32

_CLOSERS = r"[\"'\u201d\u2019\u00bb)\]\u300d\u300f]{0,2}"
_BOUNDARIES = [  # strongest first; each match ends where a chunk may begin
    re.compile(pattern)
    for pattern in (
        r"\n[ \t\r]*\n(?=\S)",  # paragraph
        r"\n[ \t\r]*\n",  # paragraph that is indented, as inside a function
        rf"[.!?\u3002]{_CLOSERS}[ \r]?\n",  # sentence that ends its line
        rf"[.!?\u0964\u061f](?<!\b[A-Z]\.){_CLOSERS} +(?=[^a-z ])|[\u3002\uff01\uff1f]{_CLOSERS}",  # sentence
        r"\n",
        r"[,;:.!?] |[\u3001\uff0c\uff1b]",  # clause
        r"\s+",
        r"(?s).(?![\u0300-\u036f\u200d\ufe0f])",  # anywhere but before an accent or inside an emoji
        r"(?s).",
    )
]
_RANKED_CHARS = 24
_BLOCK_CHARS = 2**17


def split(text: str, size: int, fits: Callable[[str], bool]) -> list[str]:
    """Cut `text` into stripped chunks of at most `size` characters, each of which `fits`.

    Chunks do not overlap, and only white space is left out. Time is linear in the text's length.
    """
    return [chunk for block in _blocks(text) for chunk in _split_block(block, size, fits)]


def _blocks(text: str) -> Iterator[str]:
    """Bound the number of boundaries ranked at once, by making some of the strongest cuts first."""
    start = 0
    while len(text) - start > _BLOCK_CHARS:
        window = (start + _BLOCK_CHARS // 4, start + _BLOCK_CHARS * 3 // 4)
        cut = next(ranked[0] for boundary in _BOUNDARIES if (ranked := _ranked(text, boundary, *window)))
        yield text[start:cut]
        start = cut
    yield text[start:]


def _ranked(text: str, boundary: re.Pattern[str], start: int, end: int) -> list[int]:
    positions = [match.end() for match in boundary.finditer(text, start, end)]
    return sorted(positions, key=lambda at: crc32(text[at : at + _RANKED_CHARS].encode()))


def _split_block(text: str, size: int, fits: Callable[[str], bool]) -> list[str]:
    @cache
    def too_long(start: int, end: int) -> bool:
        return end - start > size or (end - start > 1 and not fits(text[start:end]))

    cuts = [0, len(text)]
    for boundary in _BOUNDARIES:
        for span in [span for span in pairwise(cuts) if too_long(*span)]:
            for cut in _ranked(text, boundary, span[0], span[1] - 1):
                index = bisect(cuts, cut)
                start, end = cuts[index - 1], cuts[index]
                shortest = max(min(size, end - start) // 4, 1)
                if start + shortest <= cut <= end - shortest and too_long(start, end):
                    cuts.insert(index, cut)
    return [chunk for start, end in pairwise(cuts) if (chunk := text[start:end].strip())]
