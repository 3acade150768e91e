"""Finds the tokens that state the question, which are the ones that the probe runs."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from ragcache.prompt.recognise import Match
from ragcache.prompt.tokens import Tokens

MAX_TOKENS = 96
EARLIER_TOKENS = 32
CLOSING_TOKENS = 12
SHORT_TURN_CHARS = 400

Stretch = tuple[int, int]
"""A range of characters in the prompt."""

_LABEL = re.compile(r"(?im)^[#*< \t]{0,8}(?:user |original )?(?:question|query)\**[:>]\**\s*")
_PARAGRAPH_END = re.compile(r"(?m)\n[ \t]*\n|^[#* \t]{0,8}\w{1,20}(?: \w{1,20}){0,2}\**:")  # or the next label
_MARKS = "?\uff1f\u061f"


def question_tokens(
    text: str, tokens: Tokens, matches: Sequence[Match], turn: str, hint: str | None, earlier: str = ""
) -> list[int]:
    """The question, then the prompt's closing tokens, from which the answer is predicted.

    The question is `hint` if the prompt has it, and otherwise what the last user message, `turn`, asks. The user
    message before that one, `earlier`, leads in where the probe would not see it: a follow-up may only say "it".
    """

    def covered(stretches: list[Stretch], limit: int) -> list[int]:
        spans = [
            range(_token_at(tokens, start), min(bisect_left(tokens.starts, end), closing.start))
            for start, end in stretches
            if start < end
        ]
        share = limit // max(1, len(spans))
        # A long stretch asks at its start or at its end.
        kept = [span if len(span) <= share else [*span[: share // 3], *span[share // 3 - share :]] for span in spans]
        return [position for span in kept for position in span]

    after_context = bisect_left(tokens.starts, matches[-1].end)
    closing = range(min(max(after_context, len(tokens.ids) - CLOSING_TOKENS), len(tokens.ids) - 1), len(tokens.ids))
    if hinted := _last(text, hint or "", len(text)):
        asked, lead = [hinted], []
    elif message := _last(text, turn, len(text)):
        previous = _last(text, earlier, message[0])
        asked = _asking(text, message, matches)
        lead = _asking(text, previous, matches) if previous and previous[1] > matches[0].start else []
    else:
        asked, lead = [(matches[-1].end, len(text))], []
    positions = {*covered(lead, EARLIER_TOKENS), *covered(asked, MAX_TOKENS), *closing}
    return [tokens.ids[position] for position in sorted(positions)]


def _token_at(tokens: Tokens, at: int) -> int:
    """The first of the tokens that hold a character."""
    return bisect_left(tokens.starts, tokens.starts[max(0, bisect_right(tokens.starts, at) - 1)])


def _last(text: str, part: str, before: int) -> Stretch | None:
    part = part.strip()
    start = text.rfind(part, 0, before) if part else -1
    return (start, start + len(part)) if start >= 0 else None


def _asking(text: str, message: Stretch, matches: Sequence[Match]) -> list[Stretch]:
    """Where a message asks: before its first stored chunk, after its last one, or both."""
    start, end = message
    inside = [match for match in matches if start <= match.start < end]
    if not inside:
        return [message if end - start <= SHORT_TURN_CHARS else _labelled(text, message) or message]
    before, after = (start, inside[0].start), (inside[-1].end, end)
    if final := _labelled(text, after):
        return [final]
    first, last = _labelled(text, before) or _marked(text, before), _marked(text, after)
    return [last] if last and not first else [first or before, last or after]


def _labelled(text: str, stretch: Stretch) -> Stretch | None:
    """The paragraph behind the last label such as `Question:`."""
    labels = list(_LABEL.finditer(text[stretch[0] : stretch[1]]))
    if not labels:
        return None
    start, body = stretch[0] + labels[-1].start(), stretch[0] + labels[-1].end()
    following = _PARAGRAPH_END.search(text, body + 1, stretch[1])
    return start, following.start() if following else stretch[1]


def _marked(text: str, stretch: Stretch) -> Stretch | None:
    """The last line with a question mark, up to the mark."""
    mark = max(text.rfind(mark, *stretch) for mark in _MARKS)
    return (max(stretch[0], text.rfind("\n", stretch[0], mark) + 1), mark + 1) if mark >= 0 else None
