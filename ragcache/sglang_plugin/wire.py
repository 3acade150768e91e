"""What the client and the plugin say to each other.

Everything travels on SGLang's own `/generate`, and so behind its API key. A spec is JSON in `extra_key`, which is the
one free field that SGLang's router forwards to the scheduler; the reply is in `meta_info`. A spec comes from the
network, so nothing in it is trusted.
"""

import base64
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from ragcache.fusion.plan import Framing, Plan, Recipe, Span
from ragcache.store.keys import Key, checked_id

FIELD = "ragcache"
MARK = "ragcache:"
"""Opens an `extra_key` that is a spec."""
PROTOCOL = 1
SGLANG_VERSION = "1.0.1"

OPERATIONS = ("info", "lacking", "held", "drop", "pin", "encode", "generate")
MAX_SPEC_CHARS = 2**23
MAX_QUESTION_TOKENS = 256


@dataclass(frozen=True)
class Spec:
    """One operation for one tenant. Each operation reads only the fields that it needs."""

    operation: str
    tenant: str
    keys: list[Key] = field(default_factory=list)
    spans: list[str] = field(default_factory=list)
    until: int = 0
    framing: Framing | None = None
    chunks: dict[str, list[int]] = field(default_factory=dict)
    plan: Plan | None = None
    prefix_cache: bool = True
    scores: bool = False
    """Asks for the selector's scores in the reply."""

    def dumps(self) -> str:
        return json.dumps({"protocol": PROTOCOL, **asdict(self)}, separators=(",", ":"))


@dataclass(frozen=True)
class Limits:
    """What a spec is checked against."""

    vocabulary: int
    layers: int
    drift_numbers: int
    """How many rates the model's drift has, on all ranks together."""
    window: int
    batch_tokens: int
    selectors: frozenset[str]


def parse(text: object, prompt_length: int, limits: Limits) -> Spec:
    """Raises ValueError, and nothing else, for a spec that is not safe to run."""
    try:
        _require(
            isinstance(text, str) and len(text) <= MAX_SPEC_CHARS, "the spec must be a JSON string of at most 8 MiB"
        )
        return _spec(json.loads(str(text)), prompt_length, limits)
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(f"the spec is malformed ({type(error).__name__}: {error})") from None


def _spec(raw: Any, prompt_length: int, limits: Limits) -> Spec:
    _require(
        raw["protocol"] == PROTOCOL, f"the plugin speaks protocol {PROTOCOL}; give both sides one version of ragcache"
    )
    _require(raw["operation"] in OPERATIONS, "the operation is unknown")
    tenant, framing = checked_id(raw["tenant"]), None
    chunks = {checked_id(span): _tokens(tokens, limits.window, limits) for span, tokens in raw["chunks"].items()}
    if raw["operation"] == "encode":
        lead_in = _tokens(raw["framing"]["lead_in"], limits.window, limits)
        instruction = _tokens(raw["framing"]["instruction"], MAX_QUESTION_TOKENS, limits)
        framing, rows = (
            Framing(tuple(lead_in), tuple(instruction)),
            [len(chunk) + len(instruction) for chunk in chunks.values()],
        )
        _require(bool(rows) and len(lead_in) + max(rows) <= limits.window, "the chunks must exist and fit the window")
        _require(sum(map(len, chunks.values())) - max(rows) <= limits.batch_tokens, "the batch is too large")
        _require(sum(rows) - max(rows) <= 4 * limits.batch_tokens, "the batch has too many chunks")
    return Spec(
        operation=raw["operation"],
        tenant=tenant,
        keys=[_key(key, tenant) for key in raw["keys"]],
        spans=list(map(checked_id, raw["spans"])),
        until=_integer(raw["until"], 0, 2**53),
        framing=framing,
        chunks=chunks,
        plan=None if raw["plan"] is None else _plan(raw["plan"], tenant, prompt_length, limits),
        prefix_cache=bool(raw["prefix_cache"]),
        scores=bool(raw["scores"]),
    )


def _plan(raw: Any, tenant: str, prompt_length: int, limits: Limits) -> Plan:
    spans: list[Span] = []
    for span in raw["spans"]:
        start = _integer(span["start"], spans[-1].end if spans else 1, prompt_length)
        end = _integer(span["end"], start + 1, prompt_length)
        spans.append(Span(_key(span["key"], tenant), start, end, _integer(span["offset"], 0, limits.window)))
    _require(bool(spans), "a plan needs spans")
    sentences = [_integer(position, 0, prompt_length + 1) for position in raw["sentences"]]
    question = _tokens(raw["question"], MAX_QUESTION_TOKENS, limits)
    return Plan(spans, question, _recipe(raw["recipe"], limits), sentences)


def _recipe(raw: Any, limits: Limits) -> Recipe:
    _require(raw["selector"] in limits.selectors, "the selector is unknown")
    return Recipe(
        selector=raw["selector"],
        ratio=None if raw["ratio"] is None else _ratio(raw["ratio"]),
        layers=tuple(_integer(layer, 0, limits.layers) for layer in raw["layers"]),
        drift=_drift(raw["drift"], limits),
        anchors=bool(raw["anchors"]),
        int8=bool(raw["int8"]),
    )


def _drift(raw: Any, limits: Limits) -> str | None:
    if raw is None:
        return None
    _require(len(base64.b64decode(raw)) == 2 * limits.drift_numbers, "the drift is another model's")
    return str(raw)


def _key(raw: Any, tenant: str) -> Key:
    _require(raw["tenant"] == tenant, "a key belongs to another tenant")
    return Key(tenant, raw["span"], raw["content"])


def _tokens(raw: Any, most: int, limits: Limits) -> list[int]:
    _require(isinstance(raw, list) and 0 < len(raw) <= most, f"a list of tokens must hold from 1 to {most}")
    _require(set(map(type, raw)) == {int} and min(raw) >= 0 and max(raw) < limits.vocabulary, "a token is unknown")
    return list(raw)


def _integer(raw: Any, start: int, stop: int) -> int:
    _require(type(raw) is int and start <= raw < stop, f"{raw!r:.20} is not an integer from {start} to {stop - 1}")
    return int(raw)


def _ratio(raw: Any) -> float:
    _require(type(raw) in (int, float) and 0 <= raw <= 1, "the ratio must be from 0 to 1")
    return float(raw)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
