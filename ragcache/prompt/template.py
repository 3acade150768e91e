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
    "Read the passages below.",
    "Enzyme\nMost enzymes are proteins. They speed up chemical reactions without being used up, and each works best "
    "within a narrow range of temperature. However, some need a metal ion or another small molecule in order to "
    "function.",
    "Tokyo Story\nTokyo Story is a 1953 film about an old couple who travel to see their children. It was directed "
    "by Yasujiro Ozu, was made in Japan, and stars Chishu Ryu and Setsuko Hara.",
    "Installation\nBefore you upgrade, make a copy of the configuration file. Run the installer, select a folder and"
    " restart the service. If an error appears, check the log (see section 4.2).",
    "Selma Lagerlof\nSelma Lagerlof (20 November 1858 - 16 March 1940) was a Swedish teacher who turned to writing. "
    'She was the daughter of an army officer, and is best known for "The Wonderful Adventures of Nils" (1906).',
    "Returns\nYou may return an item within 30 days if it is unused. Refunds are made to the original account, and "
    "usually take five working days. Contact the support team if your order has not arrived.",
    "Kind of Blue\nThe American trumpeter Miles Davis recorded this album in New York City, with a band that "
    "included John Coltrane. Columbia Records released it on August 17, 1959.",
    "Reuters\nReuters is a company that gathers news and sells it to newspapers and banks. Paul Reuter opened its "
    "London office in October 1851, and it has had Canadian owners since 2008.",
    "Hanseatic League\nBy the late 14th century the League had come to control much of the trade on the Baltic Sea. "
    "Its power declined as Sweden, England and the Dutch Republic built fleets of their own, and its assembly met "
    "for the last time in 1669.",
)
"""Stands before every chunk while its KV is computed, and so is part of every key.

A chunk in a prompt usually follows other passages, and its KV is nearer the truth if it did so here too. They
are of many kinds, and hold a date and an "in the": SmolLM2 turns the first of those that it meets into an attention
sink, and without them nearly every chunk would bring a sink of its own into the prompt.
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


def framing(tokeniser: Tokeniser, reach: int) -> Framing:
    """The lead-in has as many of its passages as fit a quarter of the tokens that the model can see at once."""
    for count in range(len(LEAD_IN), 0, -1):
        lead_in = _opening_turn(tokeniser, "".join(f"{part}\n\n" for part in LEAD_IN[:count]))
        if len(lead_in) <= reach // 4:
            break
    return Framing(tuple(lead_in), tuple(tokeniser.plain(ANCHOR_INSTRUCTION).ids))


def _opening_turn(tokeniser: Tokeniser, text: str) -> list[int]:
    """`text` as the start of a user's turn in the model's own template, whatever template the prompts use."""
    opening = tokeniser.document_opening
    if tokeniser.tokenizer.chat_template:
        turn = tokeniser.tokenizer.apply_chat_template(
            [{"role": "user", "content": f"{text}\0"}],
            chat_template=_FIXED_DATE + tokeniser.tokenizer.get_chat_template(),
            tokenize=False,
        )
        text, opening = turn.partition("\0")[0], []
    # Followed by a word, as it will be: white space at the very end of a text is tokenised differently.
    ids, starts = tokeniser.prompt(f"{text}The")
    return opening + ids[: bisect_left(starts, len(text))]
