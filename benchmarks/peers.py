"""Time to first token on SGLang with the plugin, beside stock SGLang and llama.cpp with their prefix caches on.

    make .venv-sglang/installed
    python -m benchmarks.peers QUESTIONS.jsonl [--llama-server PATH --gguf PATH]

Each question is asked with its passages in several orders, and every engine gets the same tokens. The servers run on
the CPU, on loopback, and only one works at a time.
"""

import argparse
import os
import random
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from ragcache.calibration.metrics import paired_ratio
from ragcache.calibration.questions import read_questions
from ragcache.calibration.templates import short_answer_prompt
from ragcache.calibration.trial import run_engine
from ragcache.engine import Engine
from ragcache.options import Options
from ragcache.prompt.recognise import Recogniser
from ragcache.settings import DEFAULT_MODEL, EngineSettings
from tests.sglang.server import PLUGIN, benchmark_server, free_port

STOCK, PLAIN = "stock SGLang", "plugin, plain request"


@contextmanager
def llama_server(program, gguf):
    """Yields a function that runs a prompt's tokens to the first new one."""
    port = free_port()
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", str(port), "-c", "8192", "-np", "1", "--offline"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    transport = httpx.HTTPTransport(retries=8)
    with (
        subprocess.Popen([*command, "--no-webui", "-t", str(os.cpu_count())], **quiet) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, transport=transport) as client,
    ):
        try:
            while not client.get("/health").is_success:
                time.sleep(0.2)
            body = {"n_predict": 1, "cache_prompt": True}
            yield lambda tokens: client.post("/completion", json={"prompt": tokens, **body}).raise_for_status()
        finally:
            process.terminate()


def time_in_turns(calls, times, turn):
    for name in list(calls)[:: -1 if turn % 2 else 1]:
        started = time.perf_counter()
        calls[name]()
        times[name].append(1000 * (time.perf_counter() - started))


def report(title, times):
    print(title)
    for name, taken in times.items():
        ratio = paired_ratio(times[STOCK], taken)
        print(f"  {name:24}{sum(taken) / len(taken):9,.0f} ms  {ratio.value:.3f}x [{ratio.low:.3f}, {ratio.high:.3f}]")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="bfloat16", help="SGLang's; float32 for a CPU without bfloat16.")
    parser.add_argument("--limit", type=int, default=2)
    parser.add_argument("--orders", type=int, default=2)
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf")
    options = parser.parse_args()
    model = snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stock = stack.enter_context(benchmark_server(model, folder / "stock", options.dtype))
        plugin = stack.enter_context(benchmark_server(model, folder / "plugin", options.dtype, *PLUGIN))
        engine = stack.enter_context(closing(Engine(folder, "benchmark", EngineSettings(**plugin.settings))))
        servers = {STOCK: stock, PLAIN: plugin}
        peers = {name: partial(server.generate, new_tokens=1) for name, server in servers.items()}
        if options.llama_server:
            peers["llama.cpp"] = stack.enter_context(llama_server(options.llama_server, options.gguf))
        for peer in peers.values():
            peer(list(range(100, 400)))

        times, lengths = defaultdict(list), []
        for question in read_questions([options.questions])[: options.limit]:
            engine.compute(question.passages)
            for order in range(options.orders):
                messages = short_answer_prompt("ask", question.text, question.shuffled(order))
                tokens = engine.prompts.build(messages, Options(), Recogniser()).tokens.ids
                fused = partial(run_engine, engine, messages, question.passages, None, max_tokens=1, prefix_cache=True)
                calls = {name: partial(peer, tokens) for name, peer in peers.items()}
                calls |= {"plugin, qcfuse@0.15": partial(fused, policy="qcfuse", ratio=0.15), "plugin, auto": fused}
                time_in_turns(calls, times, order)
                lengths.append(len(tokens))
        report(f"First token, {len(lengths)} prompts of about {sum(lengths) // len(lengths):,} tokens", times)

        times = defaultdict(list)
        for turn in range(24):
            tokens = random.Random(turn).sample(range(100, 10_000), 24)
            time_in_turns({name: partial(server.generate, tokens) for name, server in servers.items()}, times, turn)
        report("Plain requests of 24 tokens in and 4 out, where an overhead would show most", times)


if __name__ == "__main__":
    main()
