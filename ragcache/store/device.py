"""The tier in the model's own memory, from which placing KV needs no transfer."""

from dataclasses import replace

import torch

from ragcache.store.entry import Entry
from ragcache.store.memory import MemoryTier


class DeviceTier(MemoryTier):
    def __init__(self, budget: int, device: torch.device) -> None:
        super().__init__(budget)
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream(device) if device.type == "cuda" else None
        self.pinned = device.type == "cuda"
        """Whether the host's entries are to be in pinned memory, from which the device can copy by itself."""

    def staged(self, entry: Entry) -> Entry:
        return replace(entry, kv=entry.kv.pin_memory()) if self.pinned else entry

    def copy(self, entry: Entry) -> Entry | None:
        """The entry on the device, unless there is no room. The calling thread waits; the model's stream does not."""
        if entry.kv.nbytes > self.budget:
            return None
        try:
            with self._module.stream(self._stream):
                return replace(entry, kv=entry.kv.to(self._device, copy=True))
        except torch.OutOfMemoryError:
            return None
