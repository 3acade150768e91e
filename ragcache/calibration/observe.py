"""Compares stored KV with a full prefill's, to learn a model's drift and which layers find the answer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ragcache.calibration.cases import Case
from ragcache.calibration.journal import Row, from_text, to_text
from ragcache.calibration.prefilled import Prefilled, each_prefilled
from ragcache.engine import Engine
from ragcache.fusion import drift
from ragcache.fusion.plan import Recipe
from ragcache.fusion.probe import question_attention
from ragcache.fusion.selectors.sentences import by_sentence

CRITICAL_LAYERS = 3
DEEPEST_SHARE = 0.75
"""`qcfuse` probes up to the deepest critical layer, and those past this part of the model rank no better."""
TOP_SHARE = 0.1
MAX_OCCURRENCES = 4


class Fit(NamedTuple):
    recipe: Recipe
    rates: Tensor
    spread: Tensor
    """The standard deviation of each channel of stored KV, [layers, 2, heads, 1, dim]."""


def observe(engine: Engine, case: Case) -> Row:
    """One case's part of the fit, as numbers alone. Its KV must be stored."""
    row: Row = {"found": []}

    def look(prefilled: Prefilled) -> None:
        if "moments" not in row:
            row.update({name: to_text(value) for name, value in _regression(prefilled).items()})
        context, plan = prefilled.context(None), prefilled.plan
        if (wanted := _answer_tokens(context.tokens[context.placed], prefilled.answer)).any():
            candidates = range(max(1, int(DEEPEST_SHARE * context.model.layers)))
            scores = question_attention(context, plan.question, candidates).cpu()
            row["found"].append([_found(wanted, by_sentence(own, context.placed, plan.sentences)) for own in scores])

    each_prefilled(engine, case, look)
    return row


def fit(rows: Sequence[Row]) -> Fit:
    """The least-squares drift over all cases, and the layers that most often had the answer in their top tenth."""
    gram, moments, spread = (
        torch.stack([from_text(row[name]) for row in rows if name in row]).mean(0)
        for name in ("gram", "moments", "spread")
    )
    rates = (gram.double().pinverse() @ moments.double()).float()
    found = [shares for row in rows for shares in row["found"]]
    layers = torch.tensor(found).mean(0).argsort(descending=True)[:CRITICAL_LAYERS].tolist() if found else []
    return Fit(Recipe("sentences", layers=tuple(layers), drift=drift.pack(rates)), rates, spread)


def _found(wanted: Tensor, ranked: Tensor) -> float:
    return float(wanted[ranked.topk(int(TOP_SHARE * len(wanted))).indices].sum() / wanted.sum())


def _regression(prefilled: Prefilled) -> dict[str, Tensor]:
    """The normal equations of the KV's error against the drift's terms."""
    decoding, grams, moments, spreads = prefilled.decoding, [], [], []
    for piece in prefilled.pieces:
        positions = torch.arange(piece.start, piece.end)
        true = decoding.workspace.kv[:, :, :, piece.start : piece.end].to(torch.float32, copy=True)
        true[:, 0] = decoding.model.rotation(positions).undo(true[:, 0])
        terms = drift.terms(positions, piece.offsets)
        stored = piece.source.whole().kv[:, :, :, piece.part].float()
        grams.append(terms.T @ terms)
        moments.append(terms.T @ true.cpu().sub_(stored))
        spreads.append(stored.std(3, correction=0, keepdim=True) / len(prefilled.pieces))
    parts = {"gram": grams, "moments": moments, "spread": spreads}
    return {name: torch.stack(each).sum(0) for name, each in parts.items()}


def _answer_tokens(placed: Tensor, answer: list[int]) -> Tensor:
    """Which placed tokens the model's own answer repeats, leaving out those that are common in the passages."""
    rare = [token for token in answer if (placed == token).sum() <= MAX_OCCURRENCES]
    return torch.isin(placed, torch.tensor(rare, dtype=placed.dtype))
