"""One prompt being fused: which positions hold exact KV, which get stored KV, and which must be computed."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ragcache.fusion.attention import attend_to_all, causal
from ragcache.fusion.placement import Piece, Placement
from ragcache.fusion.plan import Span
from ragcache.fusion.protocol import Cache, Model, Projections, send
from ragcache.store.entry import Source
from ragcache.store.keys import Key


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
        self,
        model: Model,
        cache: Cache,
        tokens: Sequence[int],
        prefix: int,
        pieces: Sequence[Piece] = (),
        drift: str | None = None,
    ) -> None:
        self.model, self.cache, self.prefix, self.pieces = model, cache, prefix, pieces
        self.tokens = torch.tensor(tokens)
        stored = torch.zeros(len(tokens), dtype=torch.bool)
        for piece in pieces:
            stored[piece.start : piece.end] = True
        self.placed = stored.nonzero()[:, 0]
        self._gaps = (~stored).nonzero()[:, 0]
        self.placement = Placement(model, cache, pieces, self.placed, drift)
        self.int8 = False

    def fresh(self, end: int) -> Tensor:
        """The positions before `end` that have neither exact nor stored KV."""
        return self._gaps[(self._gaps >= self.prefix) & (self._gaps < end)]

    def compute(self, end: int, repaired: Tensor | None = None, *, output: bool) -> Tensor | None:
        """Runs the fresh tokens before `end` and the `repaired` ones, which are on the device, in one pass.

        With `output`, returns the last row's final hidden state. Nothing reads the other rows after the last layer,
        so there they only leave their KV.
        """
        rows = send(self.fresh(end), self.model)
        if repaired is not None:
            rows = torch.cat([rows, repaired]).sort().values
        hidden, rough = None, len(rows) - (end - self.pieces[-1].end) if self.int8 else 0
        for first in range(0, len(rows), self.model.max_rows):
            stop = first + self.model.max_rows
            hidden = self._pass(rows[first:stop], end, max(0, rough - first), output=output and stop >= len(rows))
        return hidden

    def extend_prefix(self) -> None:
        """Computes the tokens before the first piece, which makes them part of the exact prefix."""
        self.compute(self.pieces[0].start, output=False)
        self.prefix = self.pieces[0].start

    def use_int8(self) -> None:
        """From now on, for the probe and for the rows up to the last piece's end, if the model can."""
        if self.model.has_int8:
            self.extend_prefix()  # it must stay exact, and the answer must not depend on whether it was cached
            self.int8 = True

    def _pass(self, rows: Tensor, end: int, rough: int, *, output: bool) -> Tensor | None:
        attention = causal(rows, self.model, end)
        sees_stored = bool(self.pieces) and end > self.pieces[0].start

        def attend(new: Projections) -> Tensor | None:
            if sees_stored:
                self.placement.place(new.layer)
            self.cache.write(new.layer, rows, new.keys, new.values)
            last = new.layer == self.model.layers - 1
            if last and not output:
                return None
            keys, values = self.cache.read(new.layer, end)
            if last:
                return attend_to_all(new.queries[:, -1:], keys, values, new.scale).expand_as(new.queries)
            return attention(new.queries, keys, values, new.scale)

        return self.model.run(send(self.tokens, self.model)[rows], rows, attend, rough)
