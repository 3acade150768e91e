"""For benchmarks: makes a prefix hit save attention, as it does on SGLang's GPU backends.

`torch_native` pads a request's queries to its whole length, so 20 new tokens cost the attention of a full prefill.
"""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention

VARIABLE = "RAGCACHE_TEST_UNPADDED_ATTENTION"


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if os.environ.get(VARIABLE):
        backend = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
        HookRegistry.register(f"{backend}._run_sdpa_forward_extend", extend, HookType.AROUND)


def extend(original, backend, queries, output, keys, values, slots, requests, lengths, hits, counts, *rest, **options):
    sizes = counts.tolist()
    for at, (own, result) in enumerate(zip(queries.split(sizes), output.split(sizes), strict=True)):
        if hits[at] < counts[at]:  # the causal kernel skips more than the padding costs
            one = (column[at : at + 1] for column in (requests, lengths, hits, counts))
            original(backend, own, result, keys, values, slots, *one, *rest, **options)
            continue
        held = slots[requests[at], : lengths[at]]
        seen = torch.ones(len(own), len(held), dtype=torch.bool).tril(int(hits[at]))
        heads = (part.transpose(0, 1)[None] for part in (own, keys[held], values[held]))
        attended = scaled_dot_product_attention(*heads, seen, scale=options["scaling"], enable_gqa=True)
        result.copy_(attended[0].transpose(0, 1))
    return output
