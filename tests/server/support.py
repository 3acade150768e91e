"""What the server's tests share."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ragcache.fusion.plan import Reuse

ROOT = Path(__file__).parents[2]
RAGCACHE = Path(sys.executable).with_name("ragcache")
PATIENCE = 120


def program(name):
    """Its path. Where it is missing the test is skipped, except in CI."""
    return shutil.which(name) or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def events(response):
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sum(one.value for family in families for one in family.samples if (one.name, one.labels) == (name, labels))


@contextmanager
def process(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as started:
        try:
            yield started
        finally:
            started.kill()


def command(*arguments):
    return subprocess.run([RAGCACHE, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE)


class Hold:
    """Makes generations pause after `after` tokens, until they are cancelled or `release` is set."""

    def __init__(self, monkeypatch, rag, after=1):
        self.reached, self.release, self.stopped = threading.Event(), threading.Event(), threading.Event()
        self.calls = 0
        generate = rag.engine.backend.generate

        def held(request, cancelled):
            self.calls += 1
            with closing(generate(request, cancelled)) as generation:
                for count, event in enumerate(generation):
                    if count == after + 1 and not isinstance(event, Reuse):
                        self.reached.set()
                        eventually(lambda: cancelled.is_set() or self.release.is_set())
                        if cancelled.is_set():
                            self.stopped.set()
                    yield event

        monkeypatch.setattr(rag.engine.backend, "generate", held)
