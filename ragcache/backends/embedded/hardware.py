"""Which device and dtype the model runs in, and the weight layout that suits them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ragcache.errors import InputError
from ragcache.settings import EngineSettings

FEW_ROWS = 96


def choose_hardware(settings: EngineSettings) -> tuple[torch.device, torch.dtype]:
    """`auto` is the fastest dtype that the device runs natively. Emulated bfloat16 is slower than float32."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [*(["cuda", *gpus] if gpus else []), "cpu"]
    if settings.device not in ("auto", *devices):
        raise InputError(f"There is no device {settings.device!r} here. Use one of auto, {', '.join(devices)}.")
    device = torch.device(devices[0] if settings.device == "auto" else settings.device)
    if settings.dtype != "auto":
        return device, getattr(torch, settings.dtype)
    if device.type == "cuda":
        return device, torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return device, torch.bfloat16 if _has_bfloat16() else torch.float32


def _has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def gains_from_int8(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and _has_onednn()


def quick_emulation(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """On a CPU without bfloat16, multiplies in float32 and rounds the result. PyTorch's own way is far slower."""
    emulated = device.type == "cpu" and dtype == torch.bfloat16 and not _has_bfloat16()
    return _WideProducts() if emulated else nullcontext()


class _WideProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (nn.functional.linear, nn.functional.scaled_dot_product_attention):
            return func(*args, **kwargs or {})
        wide = (arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args)
        return func(*wide, **kwargs or {}).to(args[0].dtype)


def tune_linear_layers(network: nn.Module, dtype: torch.dtype) -> None:
    """On an x86 CPU, runs linear layers through oneDNN where that is faster. They then have no gradients.

    With AVX-512, each weight is stored in oneDNN's own layout, into which every call would otherwise copy it. With
    AVX2 that layout is slower on long prompts, so weights stay as they are and only passes of few rows use oneDNN.
    """
    vectors = torch.backends.cpu.get_cpu_capability()
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and _has_bfloat16())
    if not (native and _has_onednn()):
        return
    # The output layer may share its weight with the embedding, so packing it would take a second copy.
    for parent in list((network.get_submodule("model") if vectors == "AVX512" else network).modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.weight.is_cpu:
                setattr(parent, name, OneDnnLinear(child, packed=vectors == "AVX512"))


class OneDnnLinear(nn.Module):
    def __init__(self, linear: nn.Linear, *, packed: bool) -> None:
        super().__init__()
        self._weight, self._packed = linear.weight.detach(), packed
        self._bias = None if linear.bias is None else linear.bias.detach()
        if packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 256)
            linear.weight = nn.Parameter(torch.empty(0))  # frees the plain layout before the next layer is packed

    def plain_weight(self) -> Tensor:
        return self._weight.to_dense()

    def forward(self, rows: Tensor) -> Tensor:
        if not self._packed and rows.numel() > FEW_ROWS * rows.shape[-1]:
            return nn.functional.linear(rows, self._weight, self._bias)
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, self._weight, self._bias, "none", [], "")
        return output
