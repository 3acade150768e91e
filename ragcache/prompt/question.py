"""Finds the tokens that state the question, which are the ones that the probe runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from ragcache.prompt.recognise import Match
from ragcache.prompt.tokens import Tokens

MAX_TOKENS = 96
CLOSING_TOKENS = 12


def question_tokens(text: str, tokens: Tokens, matches: Sequence[Match], turn: str, hint: str | None) -> list[int]:
    """The question, then the prompt's closing tokens, from which the answer is predicted.

    The question is `hint` if the prompt has it. Otherwise it is the last user message, `turn`, without the stored
    chunks and what lies between them; and if the part after the chunks asks something, that part alone.
    """
    after_context = bisect_left(tokens.starts, matches[-1].end)
    closing = range(min(max(after_context, len(tokens.ids) - CLOSING_TOKENS), len(tokens.ids) - 1), len(tokens.ids))
    positions: set[int] = set()
    for start, end in _question_ranges(text, matches, turn.strip(), (hint or "").strip()):
        if start < end:
            positions.update(range(max(0, bisect_right(tokens.starts, start) - 1), bisect_left(tokens.starts, end)))
    asked = sorted(positions.difference(closing))
    if len(asked) > MAX_TOKENS:  # a long message asks at its start or at its end
        asked = asked[: MAX_TOKENS // 3] + asked[-2 * MAX_TOKENS // 3 :]
    return [tokens.ids[position] for position in (*asked, *closing)]


def _question_ranges(text: str, matches: Sequence[Match], turn: str, hint: str) -> list[tuple[int, int]]:
    if hint and (start := text.rfind(hint)) >= 0:
        return [(start, start + len(hint))]
    start = text.rfind(turn) if turn else -1
    if start < 0:
        return [(matches[-1].end, len(text))]
    end = start + len(turn)
    inside = [match for match in matches if start <= match.start < end]
    if not inside:
        return [(start, end)]
    before, after = (start, inside[0].start), (inside[-1].end, end)
    return [after] if "?" in text[after[0] : end] else [before, after]
