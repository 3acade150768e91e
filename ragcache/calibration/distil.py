"""Trains the drift's rates, with the repair in the loop, so that fused answers match full prefill's.

Least squares treats every number in the KV alike. This weighs each by what it does to the answer.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from ragcache.backends.embedded.decoding import Workspace
from ragcache.backends.embedded.model import TransformersModel, load_network
from ragcache.calibration.cases import Case
from ragcache.calibration.journal import Row, from_text, to_text
from ragcache.calibration.observe import Fit
from ragcache.calibration.prefilled import Prefilled, each_prefilled
from ragcache.calibration.trial import token_divergences
from ragcache.engine import Engine
from ragcache.fusion import drift
from ragcache.fusion.attention import last_rows_weights
from ragcache.fusion.fuse import fuse
from ragcache.fusion.plan import Recipe
from ragcache.fusion.protocol import Projections

RATIO = 0.15
STEP = 8e-4
"""As a share of each channel's spread. It falls to a fifth of this over the run."""


class Distiller:
    """Takes one step for each case. A row holds its case's gradient, so adding the rows again restores a run."""

    def __init__(self, engine: Engine, fit: Fit, cases: int) -> None:
        self._engine, self._fit = engine, fit
        self._change = torch.zeros_like(fit.rates)
        self._optimiser = torch.optim.Adam([self._change], STEP, betas=(0.8, 0.99))
        self._schedule = torch.optim.lr_scheduler.LinearLR(self._optimiser, 1, 0.2, cases)
        self._gain = 0.0
        self._differentiable = cache(self._differentiable_model)

    def add(self, row: Row) -> None:
        self._change.grad = from_text(row["gradient"]).float()
        self._optimiser.step()
        self._schedule.step()
        self._gain += row["fitted_loss"] - row["loss"]

    def recipe(self) -> Recipe:
        """With the trained rates if they did better than the fitted ones, on each case before it was trained on."""
        return self._recipe() if self._gain > 0 else self._fit.recipe

    def measure(self, case: Case) -> Row:
        """The case's KV must be stored."""
        gradient, row = torch.zeros_like(self._change), {"loss": 0.0, "fitted_loss": 0.0}
        for own, loss, fitted_loss in each_prefilled(self._engine, case, self._measure):
            if own.isfinite().all():  # float16 can overflow
                gradient += own * self._fit.spread
                row["loss"] += loss
                row["fitted_loss"] += fitted_loss
        return {**row, "gradient": to_text(gradient.bfloat16())}

    def _recipe(self) -> Recipe:
        return replace(self._fit.recipe, drift=drift.pack(self._fit.rates + self._change * self._fit.spread))

    def _measure(self, prefilled: Prefilled) -> tuple[Tensor, float, float]:
        """One question's gradient and loss, and its loss with the training undone on the tokens that stay stored."""
        recipe = replace(self._recipe(), ratio=RATIO)
        context = prefilled.context(recipe.drift)
        model, end = self._differentiable(prefilled.decoding.model), context.pieces[-1].end
        tokens = prefilled.tokens[end:] + prefilled.answer[:-1]
        log_probs = partial(_log_probs, model, prefilled.decoding.workspace, tokens, end)
        teacher = log_probs(None)

        repaired = fuse(context, replace(prefilled.plan, recipe=recipe), output=False).chosen
        terms = torch.zeros(end, drift.TERMS, device=model.device)
        terms[context.placement.slots] = context.placement.terms.float()
        terms[repaired] = 0

        def loss(rates: Tensor) -> Tensor:
            moved = (terms @ layer for layer in rates.to(model.device))
            divergence = token_divergences(teacher, log_probs(moved))
            # The question's own tokens add examples, and the root keeps one bad answer from deciding the step.
            return (divergence[-len(prefilled.answer) :].mean() + divergence.mean()).clamp(min=1e-8).sqrt()

        fitted_loss = float(loss(-self._change * self._fit.spread))
        with torch.inference_mode(False):
            rates, terms = torch.zeros_like(self._change, requires_grad=True), terms.clone()
            now = loss(rates)
            return torch.autograd.grad(now, rates)[0], float(now.detach()), fitted_loss

    def _differentiable_model(self, model: TransformersModel) -> TransformersModel:
        """On a CPU the engine's own linear layers pass no gradients, so there it is a second copy."""
        if model.device.type != "cpu":
            return model
        with torch.inference_mode(False):
            return TransformersModel(load_network(self._engine.backend.checkpoint, model.device, model.dtype))


def _log_probs(
    model: TransformersModel, workspace: Workspace, tokens: list[int], start: int, moved: Iterator[Tensor] | None
) -> Tensor:
    """Runs `tokens` at `start` and writes nothing. `moved` gives what to add to each layer's unrotated KV before it."""
    rotation = model.rotation(torch.arange(start))

    def attend(new: Projections) -> Tensor:
        keys, values = workspace.read(new.layer, start)
        if moved:
            more = next(moved).to(model.dtype)
            keys, values = keys + rotation.apply(more[0].clone()), values + more[1]
        keys, values = torch.cat([keys, new.keys], 1), torch.cat([values, new.values], 1)
        weights = last_rows_weights(new.queries, keys, new.scale).to(model.dtype)
        return (weights.view(len(keys), -1, keys.shape[1]) @ values).view(new.queries.shape)

    hidden = model.run_all(torch.tensor(tokens), torch.arange(len(tokens)) + start, attend)
    assert hidden is not None
    return model.logits(hidden).log_softmax(-1)
