from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform


class PlainCpu(CpuDeviceMixin, SRTPlatform):
    """Declared out-of-tree, for which SGLang uses plain PyTorch in place of its compiled kernels."""

    _enum = PlatformEnum.OOT

    def is_pin_memory_available(self, device=None):
        return False

    def get_default_attention_backend(self):
        return "torch_native"
