"""The entry format: a safetensors file in which every tensor has a checksum, so that each can be read alone.

The layout is described in docs/formats.md. Any change to it needs a new `FORMAT_VERSION`.
"""

import threading
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ragcache.store.entry import Anchors, DamagedEntryError, Entry
from ragcache.store.keys import FORMAT_VERSION, Key

_UNREADABLE = (OSError, SafetensorError, KeyError, ValueError, RuntimeError)


def serialise(key: Key, entry: Entry) -> bytes:
    tensors = {"tokens": torch.tensor(entry.tokens, dtype=torch.int32)}
    tensors |= {f"anchors.{name}": part for name, part in entry.anchors()._asdict().items()}
    tensors |= {f"layers.{index}": kv for index, kv in enumerate(entry.kv)}
    checksums = {name: _checksum(key, name, tensor) for name, tensor in tensors.items()}
    return save(tensors, {"format": str(FORMAT_VERSION), **checksums})


def _checksum(key: Key, name: str, tensor: Tensor) -> str:
    """Covers the key, name, type and shape too, so a damaged header or another entry's file fails it."""
    seed = zlib.crc32(f"{key} {name} {tensor.dtype} {tuple(tensor.shape)}".encode())
    return f"{zlib.crc32(tensor.view(torch.uint8).numpy().data, seed):08x}"


class EntryFile:
    """An entry on disk, read one layer at a time. Thread-safe; each layer is read and checked once."""

    resident = False

    def __init__(self, key: Key, path: Path, *, pinned: bool = False) -> None:
        self.key, self._pinned = key, pinned
        try:
            # Not mapped: touching a mapped file that has been truncated kills the process.
            self._file = safe_open(path, "pt", backend="pread")
        except _UNREADABLE as error:
            raise DamagedEntryError(key, error) from error
        self._checksums = self._file.metadata() or {}
        if self._checksums.get("format") != str(FORMAT_VERSION):
            raise DamagedEntryError(key, f"not format {FORMAT_VERSION}")
        self.tokens: list[int] = self._read("tokens").tolist()
        self._offsets = self._read("anchors.offsets")
        self.depth = len(self._offsets)
        self._lock = threading.Lock()
        self._loaded: set[int] = set()
        self._kv = torch.empty(0)

    def layers(self, which: slice) -> Tensor:
        for index in range(self.depth)[which]:
            if index not in self._loaded:
                self._load(index)
        return self._kv[which]

    def anchors(self) -> Anchors:
        return Anchors(self._offsets, self._read("anchors.kv"))

    def whole(self) -> Entry:
        """Reads the layers that remain. The result shares their memory."""
        return Entry(self.tokens, self.layers(slice(None)), self._offsets)

    @torch.inference_mode()
    def _load(self, index: int) -> None:
        with self._lock:
            if index in self._loaded:
                return
            layer = self._read(f"layers.{index}")
            if not self._loaded:
                self._kv = torch.empty(self.depth, *layer.shape, dtype=layer.dtype, pin_memory=self._pinned)
            # Through numpy, because torch would start a second team of threads beside the model's.
            self._kv[index].view(torch.uint8).numpy()[...] = layer.view(torch.uint8).numpy()
            self._loaded.add(index)

    def _read(self, name: str) -> Tensor:
        try:
            tensor: Tensor = self._file.get_tensor(name)
            if self._checksums[name] != _checksum(self.key, name, tensor):
                raise ValueError(f"{name} fails its checksum")
        except _UNREADABLE as error:
            raise DamagedEntryError(self.key, error) from error
        return tensor
