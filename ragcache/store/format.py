"""The entry format: a safetensors file in which every tensor has a checksum, so that each can be read alone.

The layout is described in docs/formats.md. Any change to it needs a new `FORMAT_VERSION`.
"""

import json
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from ragcache.store.entry import Anchors, DamagedEntryError, Entry
from ragcache.store.keys import FORMAT_VERSION, Key

Read = Callable[[int, int], bytearray]
"""The bytes from a start to a stop, or as many as there are. May wait for them, and raise OSError."""

_DTYPES = {"I64": torch.int64, "I8": torch.int8, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_UNREADABLE = (OSError, AttributeError, KeyError, OverflowError, TypeError, ValueError, RuntimeError)


def serialise(key: Key, entry: Entry, *, int8: bool = False) -> bytes:
    """safetensors orders tensors by width and then name, which puts them in the order that a reader needs them."""
    anchors, layers = entry.anchors(), entry.kv
    tensors = {"tokens": torch.tensor(entry.tokens), "anchors.offsets": anchors.offsets, "anchors.kv": anchors.kv}
    if int8:
        tensors["scales"] = layers.abs().amax(3, keepdim=True).float().div_(127).clamp_(min=1e-20)
        layers = (layers / tensors["scales"]).round_().to(torch.int8)
    tensors |= {f"layers.{index:03}": kv for index, kv in enumerate(layers)}
    checksums = {name: _checksum(key, name, tensor) for name, tensor in tensors.items()}
    return save(tensors, {"format": str(FORMAT_VERSION), **checksums})


def _checksum(key: Key, name: str, tensor: Tensor) -> str:
    """Covers the key, name, type and shape too, so a damaged header or another entry's file fails it."""
    seed = zlib.crc32(f"{key} {name} {tensor.dtype} {tuple(tensor.shape)}".encode())
    return f"{zlib.crc32(tensor.view(torch.uint8).numpy().data, seed):08x}"


def from_bytes(data: bytes | bytearray) -> Read:
    return lambda start, stop: bytearray(memoryview(data)[start:stop])


class FromFile:
    """A `Read`. The file is not mapped: touching a mapped file that has been truncated kills the process."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)

    def __call__(self, start: int, stop: int) -> bytearray:
        data = bytearray(max(0, min(stop, os.fstat(self._descriptor).st_size) - start))
        os.preadv(self._descriptor, [data], start)
        return data

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            os.close(self._descriptor)


class EntryFile:
    """An entry on disk or on its way from the shared tier. Thread-safe; each layer is read and checked once.

    It reads the header itself, since safetensors opens only whole local files.
    """

    resident = False

    def __init__(self, key: Key, read: Read, *, pinned: bool = False) -> None:
        self.key, self._bytes, self._pinned = key, read, pinned
        with self._checking():
            self._start = 8 + int.from_bytes(read(0, 8), "little")
            self._header = json.loads(read(8, min(self._start, 2**20)))
            if self._header["__metadata__"]["format"] != str(FORMAT_VERSION):
                raise ValueError(f"not format {FORMAT_VERSION}")
        self.tokens: list[int] = self._read("tokens").tolist()
        self._offsets = self._read("anchors.offsets")
        self.depth = len(self._offsets)
        self._lock = threading.Lock()
        self._loaded: set[int] = set()
        self._kv = self._scales = torch.empty(0)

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
            layer = self._read(f"layers.{index:03}")
            if layer.dtype == torch.int8:
                if not self._loaded:
                    self._scales, self._dtype = self._read("scales"), self.anchors().kv.dtype
                layer = torch.from_numpy(layer.numpy() * self._scales[index].numpy()).to(self._dtype)
            if not self._loaded:
                self._kv = torch.empty(self.depth, *layer.shape, dtype=layer.dtype, pin_memory=self._pinned)
            # Through numpy, because torch would start a second team of threads beside the model's.
            self._kv[index].view(torch.uint8).numpy()[...] = layer.view(torch.uint8).numpy()
            self._loaded.add(index)

    def _read(self, name: str) -> Tensor:
        with self._checking():
            about = self._header[name]
            data = self._bytes(*(self._start + offset for offset in about["data_offsets"]))
            tensor = torch.frombuffer(data, dtype=_DTYPES[about["dtype"]]).view(about["shape"])
            if self._header["__metadata__"][name] != _checksum(self.key, name, tensor):
                raise ValueError(f"{name} fails its checksum")
        return tensor

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE as error:
            raise DamagedEntryError(self.key, error) from error
