"""`ragcache serve` as a process of its own: what HTTP adds to the first token, and how it stands up to load.

python -m benchmarks.server overhead [--model M]
python -m benchmarks.server load [--model M] [--clients 32] [--seconds 120]

Without --model it runs a tiny random one, so that the server rather than the model is what is busy.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

import httpx
import openai

from ragcache import RagCache
from tests.server.support import RAGCACHE, metric, process
from tests.support import passage, save_tiny_model

FUSED = {"policy": "qcfuse", "prefix_cache": False}


@contextmanager
def serving(folder, model):
    with process(RAGCACHE, "serve", "--kb", folder, "--model", model, "--port=0", "--json") as server:
        yield json.loads(server.stdout.readline())["url"]
        server.terminate()
        server.wait()


def summary(values):
    return f"median {median(values):.1f} ms, 95th percentile {quantiles(values, n=20)[-1]:.1f} ms"


def overhead(folder, model, arguments):
    texts = [passage(seed, 60) for seed in range(3)]
    messages = [{"role": "user", "content": "\n\n".join([*texts, "What is this about?"])}]

    def timed(pieces):
        """Milliseconds to the first text as the caller sees it, and beyond what the engine measured."""
        started = time.perf_counter()
        seen = [(1000 * (time.perf_counter() - started), piece) for piece in pieces()]
        first = next(at for at, piece in seen if isinstance(piece, str) and piece)
        return first, first - seen[-1][1]

    def library(rag):
        yield from (stream := rag.stream_chat(messages, max_tokens=4, **FUSED))
        yield stream.answer.usage.ttft_ms

    def official(api):
        options = {"max_tokens": 4, "stream": True, "extra_body": {"ragcache": FUSED}}
        for chunk in api.chat.completions.create(model="any", messages=messages, **options):
            yield chunk.choices[0].delta.content
        yield chunk.ragcache["ttft_ms"]

    with serving(folder, model) as url, RagCache(folder) as near, RagCache(folder.with_name("own"), model=model) as own:
        api = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        near.precompute(texts), own.precompute(texts)
        ways = {"in process": lambda: library(own), "openai client": lambda: official(api)}
        ways["RemoteRagCache"] = lambda: library(near)
        rounds = [{name: timed(way) for name, way in ways.items()} for _ in range(arguments.rounds + 5)][5:]
    for name in ways:
        totals, beyond = zip(*(one[name] for one in rounds), strict=True)
        print(f"{name}: first token {summary(totals)}; outside the engine {summary(beyond)}")


class Client:
    """Owns one document with two versions, and knows what each must answer from asking while all else was quiet."""

    def __init__(self, number, http, counts):
        self.http, self.counts, self.random = http, counts, random.Random(number)
        self.name, self.version, self.expected = f"client-{number}.md", 0, {}
        self.texts = [f"Client {number}, version {version}. {passage(2 * number + version, 50)}" for version in (0, 1)]

    async def send(self, method, path, **parts):
        return (await self.http.request(method, f"/v1/{path}", **parts)).raise_for_status()

    async def upload(self):
        self.version = 1 - self.version
        await self.send("POST", "files", files={"file": (self.name, self.texts[self.version])})

    async def churn(self):
        """Text that the server has never seen, so that a leak would grow."""
        place = {"id": f"new-{self.name}"}
        await self.send("PUT", "document", params=place, json={"text": passage(self.random.random(), 50)})
        await self.send("DELETE", "document", params=place)

    async def ask(self):
        body = {"question": f"What does {self.name} say?", "filter": {"document_id": self.name}, "max_tokens": 6}
        answer = (await self.send("POST", "ask", json=body | FUSED)).json()
        self.counts["wrong"] += [hit["text"] for hit in answer["sources"]] != [self.texts[self.version]]
        self.check("ask", answer["text"])

    def chat_body(self, max_tokens):
        messages = [{"role": "user", "content": f"Read this.\n\n{self.texts[self.version]}\n\nWhose is it?"}]
        return {"messages": messages, "max_tokens": max_tokens, "stream": True, "ragcache": FUSED}

    async def chat(self):
        lines = (await self.send("POST", "chat/completions", json=self.chat_body(6))).text.split("\n\n")[:-2]
        self.check("chat", "".join(json.loads(line[6:])["choices"][0]["delta"].get("content", "") for line in lines))

    async def disconnect(self):
        """Asks for a long answer, and leaves while it waits or after its first token."""
        lines_to_read = self.random.choice([1, 3])
        async with self.http.stream("POST", "/v1/chat/completions", json=self.chat_body(3000)) as reply:
            async for _ in reply.raise_for_status().aiter_lines():
                if not (lines_to_read := lines_to_read - 1):
                    break

    def check(self, kind, text):
        self.counts["wrong"] += self.expected.setdefault((kind, self.version), text) != text

    async def run(self, until):
        while time.monotonic() < until:
            [step] = self.random.choices(
                [self.ask, self.chat, self.upload, self.churn, self.disconnect], [4, 4, 1, 1, 1]
            )
            await step()
            self.counts[step.__name__] += 1


async def crowd(url, arguments):
    counts, memory = Counter(wrong=0), []
    limits = httpx.Limits(max_keepalive_connections=None, keepalive_expiry=2)
    async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits) as http:
        clients = [Client(number, http, counts) for number in range(arguments.clients)]
        for client in clients * 2:
            await client.upload(), await client.ask(), await client.chat()
        expected = [text for client in clients for text in client.expected.values()]
        print(f"{len(set(expected))} of the {len(expected)} expected answers are distinct")
        running = asyncio.gather(*(client.run(time.monotonic() + arguments.seconds) for client in clients))
        with httpx.Client(base_url=url) as watcher:
            for _ in range(12):
                await asyncio.sleep(arguments.seconds / 12)
                memory.append(round(metric(watcher, "process_resident_memory_bytes") / 2**20))
            await running
            cancelled = metric(watcher, "ragcache_answers_total", end="cancelled")
    print(f"{dict(counts)}; the server cancelled {cancelled:.0f}\nResident MiB at each twelfth: {memory}")
    return counts["wrong"]


def load(folder, model, arguments):
    with serving(folder, model) as url:
        return asyncio.run(crowd(url, arguments)) > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["overhead", "load"])
    parser.add_argument("--model")
    for option, default in {"rounds": 100, "clients": 32, "seconds": 120}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure = {"overhead": overhead, "load": load}[given.measure]
        raise SystemExit(measure(Path(scratch, "kb"), given.model or save_tiny_model(Path(scratch, "model")), given))
