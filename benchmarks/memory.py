"""The memory that a fused query takes on the embedded backend, on Linux.

python -m benchmarks.memory QUESTIONS.jsonl
"""

import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from ragcache.calibration.questions import read_questions
from ragcache.calibration.templates import short_answer_prompt
from ragcache.calibration.trial import run_engine
from ragcache.engine import Engine
from ragcache.settings import EngineSettings


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main():
    question = read_questions([Path(sys.argv[1])])[0]
    with tempfile.TemporaryDirectory() as folder, closing(Engine(Path(folder), "memory", EngineSettings())) as engine:
        engine.verify()
        libraries = mebibytes("VmRSS")
        engine.warm_up()
        loaded = mebibytes("VmRSS")
        engine.compute(question.passages)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        for order in range(3):
            messages = short_answer_prompt("ask", question.text, question.shuffled(order))
            trial = run_engine(engine, messages, question.passages, None, policy="auto")
        stored = engine.backend.figures()["bytes"]["memory"] / 2**20
        copy = engine.backend.runner._workspace.kv[:, :, :, : trial.prompt_tokens].nbytes / 2**20
        peak = mebibytes("VmHWM")
    parts = {"libraries": libraries, "model": loaded - libraries, "stored KV": stored, "the query's KV": copy}
    print(f"Peak over three queries of {trial.prompt_tokens:,} tokens: {peak:,.0f} MiB")
    for name, size in (parts | {"the rest": peak - sum(parts.values())}).items():
        print(f"  {name:16}{size:7,.0f}")


if __name__ == "__main__":
    main()
