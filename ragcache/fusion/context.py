"""One prompt being fused: which positions hold exact KV, which get stored KV, and which must be computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ragcache.fusion.attention import CausalAttention, attend_to_all
from ragcache.fusion.plan import Span
from ragcache.fusion.protocol import Cache, Model, Projections, send
from ragcache.store.entry import Source
from ragcache.store.keys import Key


@dataclass(frozen=True)
class Piece:
    """The part of an entry that stands at `start`..`end` of the prompt."""

    source: Source
    start: int
    end: int
    offset: int

    @property
    def part(self) -> slice:
        return slice(self.offset, self.offset + self.end - self.start)


def usable_pieces(
    tokens: Sequence[int], spans: Sequence[Span], sources: Mapping[Key, Source], prefix: int
) -> tuple[list[Piece], list[str]]:
    """The stored KV past `prefix` whose tokens equal the prompt's, and the ids of the spans that have none."""
    pieces, missing = [], []
    for span in spans:
        source, start = sources.get(span.key), max(span.start, prefix)
        piece = source and Piece(source, start, span.end, span.offset + start - span.start)
        if not piece or (start < span.end and piece.source.tokens[piece.part] != list(tokens[start : span.end])):
            missing.append(span.key.span)
        elif start < span.end:
            pieces.append(piece)
    return pieces, missing


class Context:
    """`cache` holds exact KV for the first `prefix` tokens, and those positions are never written."""

    def __init__(
        self, model: Model, cache: Cache, tokens: Sequence[int], prefix: int, pieces: Sequence[Piece] = ()
    ) -> None:
        self.model, self.cache, self.prefix, self.pieces = model, cache, prefix, pieces
        self.tokens = torch.tensor(tokens)
        stored = torch.zeros(len(tokens), dtype=torch.bool)
        for piece in pieces:
            stored[piece.start : piece.end] = True
        self.placed = stored.nonzero()[:, 0]
        self._gaps = (~stored).nonzero()[:, 0]
        self._placed_slots = send(self.placed, model)
        self._rotation = model.rotation(self.placed)
        self._placed_layers: set[int] = set()

    @property
    def fresh(self) -> Tensor:
        """Positions that have neither exact nor stored KV."""
        return self._gaps[self.prefix :]

    def place(self, layer: int) -> tuple[Tensor, Tensor]:
        """Puts one layer's stored KV into the cache, rotated to where it now stands, and returns it."""
        parts = [[kv[self.model.heads, piece.part] for kv in piece.source.layer(layer)] for piece in self.pieces]
        keys, values = (self._join(side, 1) for side in zip(*parts, strict=True))
        self.cache.write(layer, self._placed_slots, self._rotation.apply(keys), values)
        self._placed_layers.add(layer)
        return keys, values

    def anchors(self, layer: int) -> tuple[Tensor, Tensor]:
        """One layer's anchors, rotated to where they stand. No layer is loaded for them."""
        positions, keys, values = (part[layer] for part in self._anchors)
        kept = (positions >= 0).nonzero()[:, 0]
        index = send(kept, self.model)
        return self.model.rotation(positions[kept]).apply(keys[:, index]), values[:, index]

    def compute(self, rows: Tensor, *, output: bool) -> Tensor | None:
        """Runs the tokens at `rows` in one pass, against the cache and over what it held for them.

        With `output`, returns the last row's final hidden state. Nothing reads the other rows after the last layer,
        so there they only leave their KV.
        """
        *earlier, final = rows.split(self.model.max_rows)
        for part in earlier:
            self._pass(part, output=False)
        return self._pass(final, output=output)

    def _pass(self, rows: Tensor, *, output: bool) -> Tensor | None:
        slots = send(rows, self.model)
        attention = CausalAttention(rows, self.model)
        sees_stored = bool(self.pieces) and attention.end > self.pieces[0].start

        def attend(new: Projections) -> Tensor | None:
            if sees_stored and new.layer not in self._placed_layers:
                self.place(new.layer)
            self.cache.write(new.layer, slots, new.keys, new.values)
            last = new.layer == self.model.layers - 1
            if last and not output:
                return None
            keys, values = self.cache.read(new.layer, attention.end)
            if last:
                return attend_to_all(new.queries[:, -1:], keys, values, new.scale).expand_as(new.queries)
            return attention(new.queries, keys, values, new.scale)

        return self.model.run(self.tokens[rows], rows, attend)

    def place_remaining(self) -> None:
        """Places the layers that no pass has needed so far."""
        for layer in range(self.model.layers):
            if layer not in self._placed_layers:
                self.place(layer)

    def extend_prefix(self) -> None:
        """Computes the tokens before the first piece, which makes them part of the exact prefix."""
        self.compute(self.fresh[: self.pieces[0].start - self.prefix], output=False)
        self.prefix = self.pieces[0].start

    @cached_property
    def _anchors(self) -> tuple[Tensor, Tensor, Tensor]:
        """All pieces' anchors. The position is -1 for one that lies outside its piece."""
        positions, keys, values = [], [], []
        for piece in self.pieces:
            anchors = piece.source.anchors()
            at = anchors.offsets + (piece.start - piece.offset)
            positions.append(at.where((at >= piece.start) & (at < piece.end), -1))
            keys.append(anchors.keys[:, self.model.heads])
            values.append(anchors.values[:, self.model.heads])
        return torch.cat(positions, 1), self._join(keys, 2), self._join(values, 2)

    def _join(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        return torch.cat([send(part, self.model) for part in parts], dim)
