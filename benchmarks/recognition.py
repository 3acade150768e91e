"""How long it takes to find stored chunks in a prompt, among 100,000.

    python -m benchmarks.recognition [--chunks N]

The chunks are random words, about 1,000 characters each. In the second set all of them open with the same 200
characters, so that the index of openings tells none apart.
"""

import argparse
import random
import statistics
import time

from ragcache.prompt.recognise import Recogniser

RUNS = 100
OPENING = "Confidential. This page is the property of the company and may not be copied. ".ljust(200, "-")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chunks", type=int, default=100_000)
    count, rng = parser.parse_args().chunks, random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(20_000)]
    bodies = [" ".join(rng.choices(words, k=165)) for _ in range(count + 32)]
    print("| Chunks | Prompt | Median, ms | Slowest, ms |\n|---|---|---|---|")
    for name, opening in (("distinct", ""), ("one opening", OPENING)):
        texts = [opening + body[len(opening) :] for body in bodies]
        stored, unknown = texts[:count], texts[count:]
        recogniser = Recogniser(stored)
        for hits, misses in ((8, 0), (32, 0), (0, 8), (0, 32)):
            times = []
            for _ in range(RUNS):
                prompt = "Context:\n" + "\n\n".join(rng.sample(stored, hits) + unknown[:misses]) + "\n\nQuestion: Why?"
                started = time.perf_counter()
                found = recogniser.find(prompt)
                times.append((time.perf_counter() - started) * 1000)
                assert len(found) == hits
            print(f"| {name} | {hits} stored, {misses} unknown | {statistics.median(times):.2f} | {max(times):.2f} |")


if __name__ == "__main__":
    main()
