"""Time to first token on a GPU, against transformers' full prefill with flash attention.

    python -m benchmarks.gpu

Needs only torch, transformers and safetensors, and downloads nothing: the weights are random, in the shape of
Llama-3.1-8B. `--shape tiny` checks the script itself on any machine.
"""

import argparse
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

from ragcache.backends.embedded.decoding import Workspace
from ragcache.backends.embedded.model import TransformersModel
from ragcache.fusion.context import Context, usable_pieces
from ragcache.fusion.encode import Encoder
from ragcache.fusion.fuse import fuse
from ragcache.fusion.plan import Framing, Plan, Recipe, Span
from ragcache.fusion.support import kv_shape
from ragcache.store.device import DeviceTier
from ragcache.store.keys import Key, digest

SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
SHAPES = {"8B": (128_256, 4096, 14_336, 32, 8), "tiny": (500, 64, 96, 4, 2)}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
OPENING_TOKENS, QUESTION_TOKENS, REPEATS = 32, 32, 5


def random_network(shape, device, dtype, layers):
    config = LlamaConfig(
        **dict(zip(SIZES, SHAPES[shape], strict=True)),
        num_hidden_layers=layers,
        max_position_embeddings=131_072,
        initializer_range=SHAPES[shape][1] ** -0.5,
        rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3},
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


class Bench:
    """One prompt of random tokens, with its chunks' KV both on the device and on the host."""

    @torch.no_grad()
    def __init__(self, network, chunks, chunk_tokens):
        self.network, self.model = network, TransformersModel(network)
        length = OPENING_TOKENS + chunks * (chunk_tokens + 1) + QUESTION_TOKENS
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(network.config.vocab_size, (length,), generator=generator).tolist()
        starts = range(OPENING_TOKENS, length - QUESTION_TOKENS, chunk_tokens + 1)
        self.spans = [Span(Key(*[digest(start)] * 3), start, start + chunk_tokens, 0) for start in starts]
        encoder, tier = Encoder(self.model, Framing((1, 2, 3), (4, 5))), DeviceTier(0, network.device)
        self.on_device, self.on_host = {}, {}
        for span in self.spans:
            [entry] = encoder.encode([self.tokens[span.start : span.end]])
            self.on_host[span.key] = tier.staged(entry.on_host())
            self.on_device[span.key] = replace(self.on_host[span.key], kv=entry.kv)
        layers, heads, dim = kv_shape(network.config)
        self.workspace = Workspace(entry.kv.new_empty(layers, 2, heads, length, dim))

    @torch.no_grad()
    def full(self):
        flash = self.network.device.type == "cuda" and self.network.dtype != torch.float32
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else nullcontext():
            ids = torch.tensor([self.tokens], device=self.network.device)
            return self.network(input_ids=ids, logits_to_keep=1).logits[0].float()

    @torch.no_grad()
    def fused(self, entries, recipe):
        pieces, _ = usable_pieces(self.tokens, self.spans, entries, 0)
        context = Context(self.model, self.workspace, self.tokens, 0, pieces)
        plan = Plan(self.spans, self.tokens[-QUESTION_TOKENS:], recipe)
        return self.model.logits(fuse(context, plan, output=True).hidden)


def milliseconds(first_logits):
    times = []
    for _ in range(REPEATS + 1):
        started = time.perf_counter()
        int(first_logits().argmax())
        times.append(time.perf_counter() - started)
    return 1000 * median(times[1:])


def check_equality(shape, device):
    """In float32, where a tolerance means something. Two passes, since one of all rows would be a stock prefill."""
    bench = Bench(random_network(shape, device, torch.float32, layers=3), chunks=4, chunk_tokens=200)
    bench.model.max_rows = 500
    for entries in (bench.on_device, bench.on_host):
        torch.testing.assert_close(bench.fused(entries, Recipe("sentences", 1.0)), bench.full(), atol=1e-3, rtol=0)
    print(f"Ratio 1.0 equals full prefill, with {bench.model.kernels.name} kernels.")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="8B")
    parser.add_argument("--chunks", type=int, nargs="+", default=[5, 20, 60])
    options = parser.parse_args(arguments)
    gpu = torch.cuda.is_available()
    if not gpu and options.shape != "tiny":
        parser.error("there is no GPU here; --shape tiny runs without one")
    device = torch.device("cuda", 0) if gpu else torch.device("cpu")
    check_equality(options.shape, device)

    layers = 32 if options.shape == "8B" else 2
    network = random_network(options.shape, device, torch.bfloat16 if gpu else torch.float32, layers)
    for chunks in options.chunks:
        bench = Bench(network, chunks, chunk_tokens=512)
        full, name = milliseconds(bench.full), torch.cuda.get_device_name() if gpu else "CPU"
        print(f"{len(bench.tokens):,} tokens, {name}, {bench.model.kernels.name} kernels: full prefill {full:.1f} ms")
        for place, entries in (("device", bench.on_device), ("host", bench.on_host)):
            for ratio in (0, 0.15, 0.5):
                fused = milliseconds(partial(bench.fused, entries, Recipe("sentences", ratio)))
                print(f"  KV in {place:6} memory, ratio {ratio:<4} {fused:8.1f} ms {full / fused:6.2f}x")


if __name__ == "__main__":
    main()
