"""Renders messages through a chat template, and tracks which spellings of control tokens the messages supplied."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ragcache.errors import InputError
from ragcache.fusion.plan import Framing
from ragcache.options import Message, clean_text
from ragcache.prompt.tokens import Tokeniser

LEAD_IN = (
    "Read the passages below.\n\n"
    "Weather\nWeather is the state of the air at a given place and time. It is described by temperature, wind, cloud "
    "and rain, and it changes from one day to the next.\n\n"
    "Paper\nPaper is a thin material made by pressing moist fibres together and drying them. It is used for writing, "
    "printing and wrapping, and it comes in many sizes.\n\n"
    "Bridge\nA bridge is a structure that carries a road or a path over an obstacle such as a valley. Its design "
    "depends on the ground, the materials and the length of the span.\n\n"
)
"""Stands before every chunk while its KV is computed, and so is part of every key.

A chunk in a prompt usually follows other passages, and its KV is nearer the truth if it did so here too.
"""

ANCHOR_INSTRUCTION = "\n\nRepeat the passage above:"

_FIXED_DATE = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}{{ '' }}"
"""Some templates print the date, and keys must not change daily. transformers passes no function to a template."""


class Rendered(NamedTuple):
    text: str
    plain: list[tuple[int, int]]
    """Character ranges that spell a control token, but came from a message."""


class Opening(NamedTuple):
    """Under "opening" in a final message: the template's own markup, with which the reply is made to begin."""

    text: str


def render(
    tokeniser: Tokeniser,
    messages: Sequence[Message],
    template: str | None,
    tools: Sequence[Any] | None = None,
    *,
    closed: bool = False,
) -> Rendered:
    """Unless `closed`, a final assistant message is continued, and after any other a new one is opened."""
    if isinstance(opening := messages[-1].get("opening"), Opening):
        before = render(tokeniser, messages[:-1], template, tools)
        return Rendered(before.text + opening.text, before.plain)
    if not (template or tokeniser.tokenizer.chat_template):
        raise InputError("The model has no chat template. Pass chat_template=, or use `complete` with a raw prompt.")
    mark = secrets.token_hex(16)

    def hide(value: Any) -> Any:
        if isinstance(value, str):
            return tokeniser.control_pattern.sub(lambda found: f"{mark}{found[0].encode().hex()}z", value)
        if isinstance(value, Mapping):
            return {hide(name): hide(item) for name, item in value.items()}
        return [hide(item) for item in value] if isinstance(value, list | tuple) else value

    continued = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    try:
        hidden = tokeniser.tokenizer.apply_chat_template(
            hide(messages),
            tools=hide(tools),
            chat_template=template,
            tokenize=False,
            add_generation_prompt=not continued and not closed,
            continue_final_message=continued and not closed,
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The chat template refused these messages: {str(error).splitlines()[0]}") from error

    parts, plain, length = [], [], 0
    for index, part in enumerate(re.split(f"{mark}([0-9a-f]+)z", hidden)):
        if index % 2:
            part = bytes.fromhex(part).decode()
            plain.append((length, length + len(part)))
        parts.append(part)
        length += len(part)
    return Rendered(clean_text("".join(parts)), plain)


def framing(tokeniser: Tokeniser) -> Framing:
    """The lead-in opens a user's turn in the model's own template, whatever template the prompts use."""
    text, opening = LEAD_IN, tokeniser.document_opening
    if tokeniser.tokenizer.chat_template:
        turn = tokeniser.tokenizer.apply_chat_template(
            [{"role": "user", "content": f"{LEAD_IN}\0"}],
            chat_template=_FIXED_DATE + tokeniser.tokenizer.get_chat_template(),
            tokenize=False,
        )
        text, opening = turn.partition("\0")[0], []
    # Followed by a word, as it will be: white space at the very end of a text is tokenised differently.
    ids, starts = tokeniser.prompt(f"{text}The")
    lead_in = opening + ids[: bisect_left(starts, len(text))]
    return Framing(tuple(lead_in), tuple(tokeniser.plain(ANCHOR_INSTRUCTION).ids))
