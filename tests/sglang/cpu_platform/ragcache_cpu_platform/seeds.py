"""SGLang's seeded sampling hashes with a compiled kernel, which this platform lacks."""

import torch


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def hashes(original, seeds, positions, columns):
        pairs = zip(seeds.tolist(), positions.tolist(), strict=True)
        generators = [torch.Generator().manual_seed(hash(pair) % 2**32) for pair in pairs]
        return torch.stack([torch.randint(2**32, columns.shape, generator=generator) for generator in generators])

    HookRegistry.register("sglang.srt.layers.sampler.murmur_hash32", hashes, HookType.AROUND)
