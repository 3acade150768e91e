"""The probe: runs the question over the placed KV to see where it looks."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ragcache.fusion.attention import causal
from ragcache.fusion.context import Context
from ragcache.fusion.protocol import Attention, Projections

MAX_LEAD_ROWS = 64
"""An uncached opening up to this long rides along with the question. A longer one is cheaper to compute once."""


def question_attention(
    context: Context, question: Sequence[int], layers: Collection[int], *, anchors: bool = False, last_row: bool = False
) -> Tensor:
    """The attention that each placed token gets at `layers`, in order: [layers, placed], the mean of heads and rows.

    The question runs after the last piece, wherever the prompt has it. It sees the prompt's opening and the pieces,
    but not the text between them. With `anchors`, the layers that are not scored show it only the anchors. With
    `last_row`, the attention of the last token, from which the answer is predicted, is added to the mean.
    """
    model = context.model
    if context.pieces[0].start - context.prefix > MAX_LEAD_ROWS:
        context.extend_prefix()
    lead = context.fresh(context.pieces[0].start)
    asked = torch.arange(len(question))
    start = max(context.pieces[-1].end, len(context.tokens) - len(question))
    opening, scores = context.pieces[0].start, []

    @lru_cache(1)
    def attention(end: int) -> Attention:
        return causal(torch.cat([lead, asked + end - len(question)]), model, end)

    def attend(new: Projections) -> Tensor | None:
        scored = new.layer in layers
        stored = (context.placement.anchors if anchors and not scored else context.placement.layer)(new.layer)
        exact = context.cache.read(new.layer, context.prefix)
        keys, values = (
            torch.cat([before, own[:, : len(lead)], placed, own[:, len(lead) :]], 1)
            for before, placed, own in zip(exact, stored, (new.keys, new.values), strict=True)
        )
        if scored:
            received = model.kernels.received(new.queries[:, len(lead) :], keys, new.scale)
            if last_row:
                received += model.kernels.received(new.queries[:, -1:], keys, new.scale)
            scores.append(received[opening : -len(question)])
            if len(scores) == len(layers):
                return None
        return attention(keys.shape[1])(new.queries, keys, values, new.scale)

    tokens = torch.cat([context.tokens[lead], torch.tensor(question)])
    positions = torch.cat([lead, (asked + start).clamp_(max=model.window - 1)])
    model.run(tokens, positions, attend, len(tokens) if context.int8 else 0)
    return model.all_ranks(torch.stack(scores)[None]).mean(0)
