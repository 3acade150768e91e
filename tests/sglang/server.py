"""Starts a real SGLang server on loopback, from the environment that `make test-sglang` builds."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx

from ragcache.sglang_plugin.wire import MARK

PYTHON = Path(__file__).parents[2] / ".venv-sglang/bin/python"
API_KEY = "test-key"
PLUGIN = ("--radix-cache-backend", "ragcache")
START_SECONDS = 400


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, model, folder, *arguments, context=4096, threads=1, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.model, self.kv, self.log = str(model), folder / "kv/entries", folder / "server.log"
        self._rendezvous = folder / "rendezvous"
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.settings = {"backend": self.url, "backend_api_key": API_KEY, "model": self.model}
        self._command = [
            *(PYTHON, "-m", "sglang.launch_server", "--model-path", self.model, "--api-key", API_KEY),
            *("--host", "127.0.0.1", "--port", port, "--context-length", context, "--max-total-tokens", 4 * context),
            *("--device", "cpu", "--dtype", "float32", "--mem-fraction-static", 0.5, "--max-running-requests", 16),
            *("--attention-backend", "torch_native", "--sampling-backend", "pytorch", "--grammar-backend", "none"),
            *("--sleep-on-idle", "--skip-server-warmup", *arguments),
        ]
        self.env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | {
            "SGLANG_PLATFORM": "plain_cpu",
            "SGLANG_EXTERNAL_MODEL_PACKAGE": "ragcache_cpu_platform.models",
            "SGLANG_HOST_IP": "127.0.0.1",  # or it asks a public address which its own is
            "GLOO_SOCKET_IFNAME": "lo",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._rendezvous}",
            "HF_HUB_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "RAGCACHE_KV_DIR": str(self.kv.parent),
            **(env or {}),
        }

    def __enter__(self):
        self._rendezvous.unlink(missing_ok=True)
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                list(map(str, self._command)), env=self.env, stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/ready").is_success:
                    return self
            time.sleep(0.3)
        self.__exit__()
        raise RuntimeError(f"SGLang did not start:\n{self.log.read_text()[-6000:]}")

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def post(self, path, body):
        return httpx.post(self.url + path, json=body, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=600)

    def generate(self, tokens, spec=None, new_tokens=4, **fields):
        """One raw request. `spec` goes to the plugin as it is."""
        sampling = {"max_new_tokens": new_tokens, "temperature": 0}
        if spec is not None:
            fields["extra_key"] = MARK + spec
        return (
            self.post("/generate", {"input_ids": tokens, "sampling_params": sampling, **fields})
            .raise_for_status()
            .json()
        )


def benchmark_server(model, folder, dtype, *arguments):
    """On every core, and with attention that a prefix hit makes cheaper."""
    env = {"RAGCACHE_TEST_UNPADDED_ATTENTION": "1"}
    return Server(model, folder, "--dtype", dtype, *arguments, threads=os.cpu_count(), env=env)
