"""Computes chunks' position-free KV and their anchors."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from ragcache.fusion.attention import among_themselves, causal, last_rows_weights
from ragcache.fusion.plan import Framing
from ragcache.fusion.protocol import Model, Projections
from ragcache.store.entry import ANCHOR_SHARE, Entry

LEADING_ANCHORS = 4


@torch.no_grad()
def seconds_per_token(model: Model) -> float:
    """Times a short prefill. All ranks must call it together."""
    encoder, tokens = (
        Encoder(model, Framing((0,), (0,))),
        min(model.window - 2, 128 if model.device.type == "cpu" else 2048),
    )
    started = time.perf_counter()
    encoder.encode([[0] * tokens])[0].anchor_offsets.cpu()
    return (time.perf_counter() - started) / tokens


class Encoder:
    """Each chunk sees the lead-in and itself, and nothing else. Entries stay on the model's device."""

    def __init__(self, model: Model, framing: Framing) -> None:
        self.model, self.framing = model, framing
        self._lead_in: list[tuple[Tensor, Tensor]] = []
        plain = among_themselves(model, len(framing.lead_in))

        def attend(new: Projections) -> Tensor | None:
            self._lead_in.append((new.keys.clone(), new.values.clone()))
            return plain(new)

        model.run(torch.tensor(framing.lead_in), torch.arange(len(framing.lead_in)), attend)

    def encode(self, chunks: Sequence[Sequence[int]]) -> list[Entry]:
        """Runs all chunks in one pass, packed end to end with no padding."""
        model = self.model
        encodings = [_Encoding(model, self.framing, chunk) for chunk in chunks]
        sizes = [len(encoding.positions) for encoding in encodings]

        def attend(new: Projections) -> Tensor | None:
            outputs = []
            packed = (part.split(sizes, 1) for part in (new.queries, new.keys, new.values))
            for encoding, queries, *own in zip(encodings, *packed, strict=True):
                keys, values = (torch.cat(pair, 1) for pair in zip(self._lead_in[new.layer], own, strict=True))
                encoding.record(Projections(new.layer, queries, keys, values, new.scale))
                if new.layer < model.layers - 1:
                    outputs.append(encoding.attention(queries, keys, values, new.scale).transpose(0, 1))
            return torch.cat(outputs).transpose(0, 1) if outputs else None

        tokens = [token for chunk in chunks for token in (*chunk, *self.framing.instruction)]
        positions = torch.cat([encoding.positions for encoding in encodings])
        model.run(torch.tensor(tokens), positions, attend)
        return [encoding.finish() for encoding in encodings]


class _Encoding:
    """Collects one chunk's entry, layer by layer."""

    def __init__(self, model: Model, framing: Framing, tokens: Sequence[int]) -> None:
        self._model, self._tokens, self._asked = model, list(tokens), len(framing.instruction)
        self._own = slice(len(framing.lead_in), len(framing.lead_in) + len(tokens))
        self.positions = torch.arange(self._own.start, self._own.stop + self._asked)
        self.attention = causal(self.positions, model, self._own.stop + self._asked)
        self._rotation = model.rotation(self.positions[: len(tokens)])
        self._scores: list[Tensor] = []

    def record(self, seen: Projections) -> None:
        keys = self._model.all_ranks(self._rotation.undo(seen.keys[:, self._own]))
        if seen.layer == 0:
            self._kv = keys.new_empty(self._model.layers, 2, *keys.shape)
        self._kv[seen.layer, 0] = keys
        self._kv[seen.layer, 1] = self._model.all_ranks(seen.values[:, self._own])
        weights = last_rows_weights(seen.queries[:, -self._asked :], seen.keys, seen.scale)
        self._scores.append(weights.amax((0, 1))[self._own])

    def finish(self) -> Entry:
        scores = self._model.all_ranks(torch.stack(self._scores)[None]).amax(0)
        scores[:, :LEADING_ANCHORS] = torch.inf
        count = min(len(self._tokens), max(LEADING_ANCHORS, math.ceil(ANCHOR_SHARE * len(self._tokens))))
        return Entry(self._tokens, self._kv, scores.topk(count).indices.sort().values)
