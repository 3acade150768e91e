"""Turns messages or raw text into the tokens that the model would see anyway, with stored chunks lined up."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ragcache.errors import InputError
from ragcache.options import Message, Options, clean_messages, clean_text
from ragcache.prompt.align import Alignment, align
from ragcache.prompt.question import question_tokens
from ragcache.prompt.recognise import Recogniser
from ragcache.prompt.template import framing, render
from ragcache.prompt.tokens import Tokeniser, Tokens

_SENTENCE_END = re.compile("[.!?](?= )|[\u3002\uff01\uff1f]|\n+")

MAX_CHARS_PER_TOKEN = 32
"""Text this much longer than the window is refused without being tokenised."""


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: Tokens
    chunks: list[tuple[str, Alignment]]
    """The recognised texts, in order, and where their tokens stand."""
    question: list[int]

    @property
    def sentences(self) -> list[int]:
        """The positions of the tokens that begin a sentence or a line."""
        return [bisect_left(self.tokens.starts, found.end()) for found in _SENTENCE_END.finditer(self.text)]


class PromptBuilder:
    """`window` bounds prompts; `reach` bounds how far a token attends, and so the length of a stored chunk."""

    def __init__(self, tokeniser: Tokeniser, template: str | None, window: int, reach: int) -> None:
        self.tokeniser, self.template, self.window = tokeniser, template, window
        self.framing = framing(tokeniser, reach)
        self._chunk_limit = max(0, reach - len(self.framing.lead_in) - len(self.framing.instruction) - 2)
        self.chunk_tokens = lru_cache(1024)(self._chunk_tokens)

    def build(self, source: Sequence[Message] | str, options: Options, spans: Recogniser) -> Prompt:
        plain: list[tuple[int, int]]
        if isinstance(source, str):
            text, plain, turns = clean_text(source), [], [source]
        else:
            messages = clean_messages(source)
            text, plain = render(self.tokeniser, messages, self.template, options.tools)
            turns = [message["content"] for message in messages if message["role"] == "user"]
        if len(text) > self.window * MAX_CHARS_PER_TOKEN:
            raise self._too_long(f"{len(text):,} characters")
        matches = spans.find(text)
        if isinstance(source, str):
            tokens = self._raw_tokens(text, [(match.start, match.end) for match in matches])
        else:
            tokens = self.tokeniser.prompt(text, plain)
        if not tokens.ids:
            raise InputError("The prompt is empty. Give it some text.")
        if len(tokens.ids) >= self.window:
            raise self._too_long(f"{len(tokens.ids):,} tokens")

        chunks: list[tuple[str, Alignment]] = []
        for match in matches:
            # The first token is the model's attention sink, and the last one gives the logits: both are computed.
            free = range(chunks[-1][1].end if chunks else 1, len(tokens.ids) - 1)
            if alignment := align(tokens, self.chunk_tokens(match.text), match.start, free):
                chunks.append((match.text, alignment))
        earlier, turn = ["", "", *turns][-2:]
        question = question_tokens(text, tokens, matches, turn, options.question, earlier) if chunks else []
        return Prompt(text, tokens, chunks, question)

    def _chunk_tokens(self, text: str) -> Tokens:
        """The tokens that are stored for a text: all, or as many as the model can see at once."""
        ids, starts = self.tokeniser.plain(clean_text(text.strip()[: self._chunk_limit * MAX_CHARS_PER_TOKEN]))
        return Tokens(ids[: self._chunk_limit], starts[: self._chunk_limit])

    def _raw_tokens(self, text: str, plain: list[tuple[int, int]]) -> Tokens:
        ids, starts = self.tokeniser.prompt(text, plain)
        opening = self.tokeniser.document_opening
        return Tokens(ids, starts) if ids[:1] == opening else Tokens(opening + ids, [0] * len(opening) + starts)

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"The prompt has {size}, and the model's window is {self.window:,} tokens with the answer. "
            "Retrieve fewer chunks or shorten the messages."
        )
