"""A real S3 server on loopback, SeaweedFS, and a relay that makes it slow."""

import json
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, suppress

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.server.support import PATIENCE, program

KEY_ID, SECRET = "test-key-id", "test-secret"
PORTS = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3:
    """`env` holds what a client needs, credentials included, so that none looks for them anywhere else."""

    def __init__(self, folder):
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
            ports = dict(zip(PORTS, (probe.getsockname()[1] for probe in probes), strict=True))
        identity = {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.port, self._log = ports["s3.port"], folder / "weed.log"
        self.env = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
        self.env |= {"AWS_ENDPOINT": f"http://127.0.0.1:{self.port}"}
        self._command = [
            *(program("weed"), "server", "-ip=127.0.0.1", "-master.telemetry=false", f"-dir={folder}"),
            *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=32", *(f"-{name}={port}" for name, port in ports.items())),
        ]
        self._folder = folder

    def __enter__(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, cwd=self._folder)
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(BaseError, OSError):
                for number in range(4):  # one of the first large writes stalls for many seconds
                    self.objects(self.url()).put(f"ready/{number}", bytes(300_000))
                return self
            time.sleep(0.2)
        self.__exit__()
        raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text()[-3000:]}")

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def url(self):
        return f"s3://kvs/{uuid.uuid4().hex}"

    def objects(self, url):
        config = {name.lower(): value for name, value in self.env.items()}
        return S3Store.from_url(
            url, config=config, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )


class Relay:
    """Passes connections on to a port. A connection that has sent `limit` bytes back waits for `on_limit` to return."""

    def __init__(self, port):
        self.limit, self.on_limit = float("inf"), lambda: None
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            sent = 0

            def ask():
                nonlocal sent
                with suppress(OSError):
                    while data := client.recv(2**16):
                        sent = 0
                        server.sendall(data)

            threading.Thread(target=ask, daemon=True).start()
            try:
                while data := server.recv(2**12):
                    if (sent := sent + len(data)) > self.limit:
                        self.on_limit()
                    client.sendall(data)
            finally:
                client.shutdown(socket.SHUT_RDWR)
