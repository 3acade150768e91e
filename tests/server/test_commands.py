"""The commands as processes of their own, beside a running owner."""

import json
import signal
import subprocess
import sys

from ragcache import RagCache
from tests.knowledge.support import article
from tests.server.support import PATIENCE, RAGCACHE, command, process


def result(*arguments):
    done = command(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_commands_go_through_the_server(rag, url, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/b.md").write_text(article(4, 5))
    assert result("ingest", tmp_path / "notes", "--kb", rag.folder)["documents"]["added"] == 1
    assert result("ask", "What?", "--max-tokens=3", "--kb", url)["text"] == rag.ask("What?", max_tokens=3).text
    assert result("remove", "a.md", "--kb", rag.folder)["removed"] == 1
    assert result("status", "--kb", rag.folder)["chunks"] == 2
    second = command("serve", "--port=0", "--kb", rag.folder)
    assert (second.returncode, "served already" in second.stderr) == (2, True)


def test_a_watch_serves_its_folder(tmp_path, tiny_model):
    (tmp_path / "a.md").write_text(article(1))
    watch = (RAGCACHE, "ingest", tmp_path / "a.md", "--watch", "--json", "--model", tiny_model)
    with process(*watch, "--kb", tmp_path / "kb") as owner:
        assert json.loads(owner.stdout.readline())["documents"]["added"] == 1
        with RagCache(tmp_path / "kb") as remote:
            assert remote.ask("What?", policy="block", max_tokens=1).usage.reused_tokens > 20
        owner.send_signal(signal.SIGTERM)
        owner.wait(PATIENCE)
    assert result("status", "--kb", tmp_path / "kb")["documents"] == 1


def test_a_waiting_command_stops_whichever_thread_gets_the_signal():
    code = """
import signal, threading
from ragcache_app.cli.common import pause
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    threading.Timer(0.5, signal.raise_signal, [signal.SIGTERM]).start()
    pause()
except KeyboardInterrupt:
    print("stopped")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=PATIENCE) == "stopped\n"


def test_help_imports_nothing_heavy():
    code = "import sys, ragcache_app.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"fastapi", "httpx", "pydantic", "qdrant_client", "torch", "transformers"} & set(loaded)
