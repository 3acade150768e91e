"""Compares stored KV with a full prefill's, to learn a model's drift and which layers find the answer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragcache.backends.embedded.decoding import WorkspaceDecoding
from ragcache.calibration.cases import Case
from ragcache.calibration.trial import Teacher, run_engine
from ragcache.engine import Engine
from ragcache.fusion import drift
from ragcache.fusion.context import Context, usable_pieces
from ragcache.fusion.placement import Piece
from ragcache.fusion.plan import Drift, Plan, Recipe
from ragcache.fusion.probe import question_attention
from ragcache.fusion.ranking import by_distance, by_sentence
from ragcache.options import Options
from ragcache.prompt.recognise import Recogniser

CRITICAL_LAYERS = 3
DEEPEST_SHARE = 0.75
"""The probe stops at the deepest critical layer, and those past this part of the model rank no better."""
DISTANCE_POWERS = (0.0, 0.5)
TOP_SHARE = 0.1
MAX_OCCURRENCES = 4

Row = dict[str, Any]


def observe(engine: Engine, case: Case) -> Row:
    """One case's part of the fit, as numbers alone. Its KV must be stored, on the embedded backend."""
    row: Row = {"found": []}

    def inspect(tokens: list[int], plan: Plan, decoding: WorkspaceDecoding) -> None:
        sources = engine.backend.store.load([span.key for span in plan.spans])  # type: ignore[attr-defined]
        pieces, _ = usable_pieces(tokens, plan.spans, sources, 0)
        if "rates" not in row:
            rates, row["weight"] = _regress(decoding, pieces, len(engine.prompts.framing.lead_in))
            row["rates"] = drift.pack(rates, 0).rates
        answer = Teacher.continuing(decoding, engine.backend.checkpoint).tokens
        context = Context(decoding.model, decoding.workspace, tokens, pieces[0].start, pieces)
        if (wanted := _answer_tokens(context.tokens[context.placed], answer)).any():
            candidates = range(math.ceil(DEEPEST_SHARE * context.model.layers))
            scores = question_attention(context, plan.question, candidates).cpu()
            weighted = (by_distance(scores, context.placed, len(tokens), power) for power in DISTANCE_POWERS)
            row["found"].append(
                [
                    [_found(wanted, by_sentence(layer, context.placed, plan.sentences)) for layer in each]
                    for each in weighted
                ]
            )

    for messages in case.prompts:
        prompt = engine.prompts.build(messages, Options(), Recogniser(case.passages))
        if plan := engine.plan(prompt, Options(policy="qcfuse"), None)[0]:
            look = partial(inspect, prompt.tokens.ids, plan)
            run_engine(engine, messages, (), None, look=look, policy="exact", max_tokens=1, prefix_cache=True)
    return row


def fitted_recipe(rows: Sequence[Row], lead_in: int) -> Recipe:
    """The least-squares drift over all cases, and the ranking that most often had the answer in its top tenth."""
    rows, host = [row for row in rows if "rates" in row], torch.device("cpu")
    summed = [row["weight"] * drift.unpack(Drift(0, row["rates"]), host, torch.float32) for row in rows]
    rates = torch.stack(summed).sum(0) / sum(row["weight"] for row in rows)
    recipe = Recipe("qcfuse", by_sentence=True, drift=drift.pack(rates, lead_in))
    if not (found := [shares for row in rows for shares in row["found"]]):
        return recipe
    shares, layers = (part[:, :CRITICAL_LAYERS] for part in torch.tensor(found).mean(0).sort(descending=True))
    best = int(shares.sum(1).argmax())
    return replace(recipe, layers=tuple(layers[best].tolist()), distance_power=DISTANCE_POWERS[best])


def _found(wanted: Tensor, ranked: Tensor) -> float:
    return float(wanted[ranked.topk(int(TOP_SHARE * len(wanted))).indices].sum() / wanted.sum())


def _regress(decoding: WorkspaceDecoding, pieces: Sequence[Piece], lead_in: int) -> tuple[Tensor, float]:
    """The slope of the KV's error against the shift, and the weight that it has beside other cases'."""
    products, weight = [], 1e-6
    for piece in pieces:
        positions = torch.arange(piece.start, piece.end)
        true = decoding.workspace.kv[:, :, :, piece.start : piece.end].to(torch.float32, copy=True)
        true[:, 0] = decoding.model.rotation(positions).undo(true[:, 0])
        shifts = drift.shift(positions, torch.arange(piece.part.start, piece.part.stop), lead_in)
        stored = piece.source.whole().kv[:, :, :, piece.part].to(true.device)
        products.append(shifts.to(true.device).T @ true.sub_(stored))
        weight += float(shifts.square().sum())
    return torch.stack(products).sum(0) / weight, weight


def _answer_tokens(placed: Tensor, answer: list[int]) -> Tensor:
    """Which placed tokens the model's own answer repeats, leaving out those that are common in the passages."""
    rare = [token for token in answer if (placed == token).sum() <= MAX_OCCURRENCES]
    return torch.isin(placed, torch.tensor(rare, dtype=placed.dtype))
