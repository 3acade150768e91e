"""Brings stored KV to the device and moves it to where it now stands, a few layers at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ragcache.fusion.drift import TERMS, terms, unpack
from ragcache.fusion.protocol import Cache, Model, send
from ragcache.store.entry import Source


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

    @property
    def offsets(self) -> Tensor:
        return torch.arange(self.part.start, self.part.stop)


class Placement:
    """Each layer is written to the cache once, when it is first asked for, so what is repaired afterwards stays."""

    def __init__(
        self, model: Model, cache: Cache, pieces: Sequence[Piece], positions: Tensor, drift: str | None
    ) -> None:
        self._model, self._cache, self._pieces = model, cache, pieces
        self.slots = send(positions, model)
        self.resident = all(piece.source.resident for piece in pieces)
        # From disk a layer is wanted as soon as it has been read, and the probe wants only a few.
        self._size = model.kernels.layers_at_once if self.resident else 1
        self._rotation = model.rotation(self.slots)
        self._drift = drift
        if drift and pieces:
            self.terms = send(terms(positions, torch.cat([piece.offsets for piece in pieces])).to(model.dtype), model)
        self._written: set[int] = set()
        self._fetching: dict[int, Callable[[], list[Tensor]]] = {}
        self._latest: tuple[int, Tensor] | None = None

    def place(self, layer: int) -> None:
        if layer - layer % self._size not in self._written:
            self.layer(layer)

    def layer(self, layer: int) -> Tensor:
        """Places a layer, and returns its stored KV, [2, heads, placed, dim]."""
        first = layer - layer % self._size
        if self._latest is None or self._latest[0] != first:
            self._latest = first, self._load(first)
        if first not in self._written:
            self._cache.write_layers(first, self.slots, self._latest[1])
            self._written.add(first)
        return self._latest[1][layer - first]

    def anchors(self, layer: int) -> Tensor:
        """One layer's anchors, [2, heads, anchors, dim], rotated to where they stand. No layer is loaded for them."""
        positions, stored = (part[layer] for part in self._anchors)
        kept = (positions >= 0).nonzero()[:, 0]
        kv = stored[:, :, send(kept, self._model)]
        at = send(positions[kept], self._model)
        self._correct(kv[None], layer, torch.searchsorted(self.slots, at))
        self._model.rotation(at).apply(kv[0])
        return kv

    def _load(self, first: int) -> Tensor:
        arrive = self._fetching.pop(first, None) or self._fetch(first)
        if self.resident and (following := first + self._size) < self._model.layers:
            self._fetching[following] = self._fetch(following)
        whole = arrive()
        pairs = zip(whole, self._pieces, strict=True)
        kv = torch.cat([layers[:, :, self._model.heads, piece.part] for layers, piece in pairs], 3)
        if kv.is_cuda:  # another stream allocated them, and must not have their memory back until this one has read it
            for part in whole:
                part.record_stream(torch.cuda.current_stream())
        self._correct(kv, first, slice(None))
        self._rotation.apply(kv[:, 0])
        return kv

    def _correct(self, kv: Tensor, first: int, placed: slice | Tensor) -> None:
        """Adds the drift to `kv`, which holds the layers from `first` on for some of the placed tokens."""
        if self._drift:
            model = self._model
            rates = unpack(self._drift, model.device, model.dtype).view(model.layers, 2, -1, TERMS, kv.shape[-1])
            own = rates[first : first + len(kv), :, model.heads].flatten(0, 2)
            kv.view(len(own), *kv.shape[3:]).baddbmm_(self.terms[placed].expand(len(own), -1, -1), own)

    def _fetch(self, first: int) -> Callable[[], list[Tensor]]:
        layers = slice(first, first + self._size)
        return self._model.kernels.fetch([piece.source.layers(layers) for piece in self._pieces], self._model)

    @cached_property
    def _anchors(self) -> tuple[Tensor, Tensor]:
        """All pieces' anchors. The position is -1 for one that lies outside its piece."""
        positions, kv = [], []
        for piece in self._pieces:
            anchors = piece.source.anchors()
            at = anchors.offsets + (piece.start - piece.offset)
            positions.append(at.where((at >= piece.start) & (at < piece.end), -1))
            kv.append(send(anchors.kv, self._model)[:, :, self._model.heads])
        return torch.cat(positions, 1), torch.cat(kv, 3)
