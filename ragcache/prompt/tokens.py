"""Tokenising with offsets, and keeping text that spells a control token as text."""

from __future__ import annotations

import re
import threading
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple


class Tokens(NamedTuple):
    ids: list[int]
    starts: list[int]
    """Where each token begins in the text. Never descends; the tokens of one character share a start."""


class Tokeniser:
    """A transformers tokenizer made safe across threads, which its own calls are not: they switch its options."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._lock = threading.Lock()
        controls = {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._control_ids = frozenset(controls)
        spellings = sorted(controls.values(), key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self.document_opening: list[int] = [
            token for token in tokenizer("a")["input_ids"][:1] if token in self._control_ids
        ]
        """The control token, if any, that the tokenizer puts before a text."""

    def plain(self, text: str) -> Tokens:
        """Makes no control tokens."""
        return self._encode(text, plain=True)

    def prompt(self, text: str, plain: Sequence[tuple[int, int]] = ()) -> Tokens:
        """Makes control tokens, except of spellings that touch the ordered character ranges in `plain`."""
        whole = self._encode(text, plain=False)
        forged = {
            spelling.start()
            for spelling in self.control_pattern.finditer(text)
            if (before := bisect_left(plain, (spelling.end(),))) and plain[before - 1][1] > spelling.start()
        }
        return self._without(forged, text, whole) if forged else whole

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    def _without(self, forged: set[int], text: str, whole: Tokens) -> Tokens:
        """Tokenises again, as plain text, each stretch between true control tokens that holds a forged one."""
        result = Tokens([], [])
        starts = [*whole.starts, len(text)]
        first, tainted = 0, False
        for index in range(len(whole.ids) + 1):
            if index < len(whole.ids):
                spelling = whole.ids[index] in self._control_ids and self.control_pattern.search(text, starts[index])
                if not spelling or spelling.start() in forged:
                    tainted |= bool(spelling)
                    continue
            if tainted:
                again = self.plain(text[starts[first] : starts[index]])
                result.ids.extend(again.ids)
                result.starts.extend(start + starts[first] for start in again.starts)
                first = index
            result.ids.extend(whole.ids[first : index + 1])
            result.starts.extend(whole.starts[first : index + 1])
            first, tainted = index + 1, False
        return result

    def _encode(self, text: str, *, plain: bool) -> Tokens:
        with self._lock:
            encoded = self.tokenizer(
                text, add_special_tokens=False, split_special_tokens=plain, return_offsets_mapping=True, verbose=False
            )
        return Tokens(encoded["input_ids"], [start for start, _ in encoded["offset_mapping"]])
