"""Tool calls: how a chat template spells them, and reading them out of a reply with transformers' parser."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ragcache.errors import InputError
from ragcache.options import Message, Options
from ragcache.prompt.template import render
from ragcache.prompt.tokens import Tokeniser
from ragcache.records import ToolCall
from ragcache.sequences import shared_length
from ragcache.stream import Emit

Syntax = dict[str, Any]
"""The `tool_calls` field of a transformers response template."""

SYNTAXES: list[Syntax] = [
    {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "content": "json"},  # Hermes, Qwen, SmolLM
    {"open_pattern": r"\s*\[TOOL_CALLS\]", "content": "json"},  # Mistral
    {"open_pattern": r'^\s*(?:<\|python_tag\|>)?(?=\{\s*"name")', "content": "json"},  # Llama 3
]
"""For tokenizers that ship no response template."""

_NAME, _ARGUMENTS = "sample_function", {"sample_key": "sample value"}
_PARAMETERS = {"type": "object", "properties": {"sample_key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A sample.", "parameters": _PARAMETERS}}]
_ASKING = [{"role": "user", "content": "Hello."}]


class CallFormat:
    """How a chat template writes tool calls, learnt by having it write one. Raises InputError if it cannot."""

    def __init__(self, tokeniser: Tokeniser, template: str | None) -> None:
        self.tokeniser, self._template = tokeniser, template
        self._asking = render(tokeniser, _ASKING, template, _TOOLS).text
        if _NAME not in self._asking:
            raise InputError(
                "The chat template ignores tools. Pass a chat_template= that lists them, or leave them out."
            )
        shipped = (getattr(tokeniser.tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls")
        sample = self._spell(_NAME, _ARGUMENTS)
        for self.syntax in filter(None, [shipped, *SYNTAXES]):
            reader = CallReader(self, _TOOLS, "", lambda text: None)
            reader.feed(sample)
            if [(call.name, call.arguments) for call in reader.finish()[1]] == [(_NAME, _ARGUMENTS)]:
                return
        raise InputError(
            f"The chat template writes tool calls as {sample!r:.80}, which cannot be read back. Pass a chat_template= "
            'that writes <tool_call>{"name": ..., "arguments": {...}}</tool_call>.'
        )

    def opening(self, options: Options) -> str:
        """The start of a call, with which the reply is made to begin where `tool_choice` demands one."""
        if options.tool_choice == "auto":
            return ""
        functions = [tool["function"] for tool in options.tools or []]
        allowed = [function for function in functions if options.tool_choice in ("required", function["name"])]
        if len(allowed) > 1:
            calls: list[tuple[str, dict[str, Any]]] = [("a", {}), ("b", {})]
        else:
            calls = [(allowed[0]["name"], arguments) for arguments in _unlike_arguments(allowed[0].get("parameters"))]
        one, other = self._spell(*calls[0]), self._spell(*calls[-1])
        # Stops short of a brace or a space, which tokenizers merge with what follows it.
        return one[: shared_length(one, other)].rstrip(" {")

    def reader(self, options: Options, emit: Emit) -> "CallReader":
        return CallReader(self, options.tools or [], self.opening(options), emit)

    def _spell(self, name: str, arguments: dict[str, Any]) -> str:
        """What the model would generate for this call, up to the token that ends its turn."""
        call = ToolCall("123456789", name, arguments).as_dict()
        turn: list[Message] = [*_ASKING, {"role": "assistant", "content": "", "tool_calls": [call]}]
        text = render(self.tokeniser, turn, self._template, _TOOLS, closed=True).text
        plain = render(self.tokeniser, [*_ASKING, {"role": "assistant", "content": "\0"}], self._template, closed=True)
        return text[shared_length(self._asking, text) :].removesuffix(plain.text.partition("\0")[2])


class CallReader:
    """Passes a reply's text on to `emit` and keeps its tool calls back.

    A call that is malformed or cut short is no call: it is emitted as text by `finish`, so that nothing is lost.
    """

    def __init__(self, form: CallFormat, tools: Sequence[Any], opening: str, emit: Emit) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        fields = {"tool_calls": {**form.syntax, "repeats": True, "optional": True}, "content": {}}
        self._parser = ResponseParser({"start_anchor": "\0", "fields": fields}, prefix="", tools=list(tools))
        self._tokeniser, self._emit = form.tokeniser, emit
        self._raw, self._passed, self._text, self._later = "", 0, "", ""
        self._values: list[Any] = []
        self._calling, self._broken = bool(opening), False
        self.feed(opening)
        self._later = ""

    def decode(self, ids: Sequence[int]) -> str:
        """Keeps control tokens, with which some models mark their calls."""
        text: str = self._tokeniser.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    def feed(self, text: str) -> None:
        self._raw += text
        if not self._broken:
            try:
                self._handle(self._parser.feed(text))
            except (ValueError, KeyError):
                self._broken = True

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The whole text, and the calls."""
        if not self._broken:
            with suppress(ValueError, KeyError):
                self._handle(self._parser.finalize()[1])
                calls = [_tool_call(value) for value in self._values]
                self._pass(self._later.rstrip())
                return self._text, calls
        self._pass(self._raw[self._passed :])
        return self._text, []

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["field"] == "tool_calls":
                self._calling = True
                if event["type"] == "region_close":
                    self._values += event["value"] if isinstance(event["value"], list) else [event["value"]]
            elif event["type"] == "region_chunk" and self._calling:
                self._later += event["text"]
            elif event["type"] == "region_chunk":
                self._pass(event["text"])

    def _pass(self, raw: str) -> None:
        self._passed += len(raw)
        if text := self._tokeniser.control_pattern.sub("", raw):
            self._text += text
            self._emit(text)


def _unlike_arguments(schema: Any) -> list[dict[str, Any]]:
    """Arguments that agree only as far as the schema dictates. Small models go astray before the first value."""
    match schema:
        case {"required": [str(key), *_], "properties": dict(properties)}:
            text = isinstance(first := properties.get(key), dict) and first.get("type") == "string"
            return [{key: "a"}, {key: "b" if text else 1}]
        case {"properties": properties} if not properties and not schema.get("additionalProperties"):
            return [{}]
    return [{}, _ARGUMENTS]


def _tool_call(value: Any) -> ToolCall:
    """Raises ValueError unless `value` names a function and its arguments."""
    match value.get("function", value) if isinstance(value, dict) else None:
        case {"name": str(name), **rest} if rest.keys() <= {"arguments", "parameters", "id", "type"}:
            if isinstance(given := rest.get("arguments", rest.get("parameters", {})), dict):
                return ToolCall(secrets.token_hex(5)[:9], name, given)  # Mistral's templates insist on nine characters
    raise ValueError(f"{value!r} is not a tool call")
