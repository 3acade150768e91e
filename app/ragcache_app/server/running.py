"""Runs the application on sockets, in the background."""

import ipaddress
import logging
import socket
import threading
from contextlib import ExitStack
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from ragcache.api import RagCache
from ragcache.errors import InputError
from ragcache.remote import door
from ragcache_app.server.app import create_app
from ragcache_app.server.guard import Guard
from ragcache_app.server.limits import DEFAULT_QUEUE

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 120
_HEADERS = [
    ("Cache-Control", "no-store"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("X-Frame-Options", "DENY"),
]


def bind(host: str = "127.0.0.1", port: int = 0, api_key: str | None = None) -> socket.socket:
    """Takes an address, which without a key must be loopback. Connections wait until a `Server` listens on it."""
    try:
        # IPv4 first, where a name has both. asyncio turns off Nagle's delay only on sockets that name their protocol.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not api_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(f"Other machines can reach {host}: set RAGCACHE_API_KEY, or leave --host out.")
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host} port {port} ({error}): choose another --host or --port.") from error


class Server:
    """Serves `rag` to its user's other processes from the start of the `with` block, and to the network on `listen`.

    Leaving the block refuses new requests and finishes the running ones. A `KeyboardInterrupt` then cuts them short.
    """

    def __init__(self, rag: RagCache, queue: int = DEFAULT_QUEUE) -> None:
        self._folder, self._app = rag.folder, create_app(rag, queue)
        self._running: dict[uvicorn.Server, threading.Event] = {}
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start(self._app, self._opened.enter_context(door.opened(self._folder)))
        except OSError as error:
            log.warning("Other commands cannot use %s meanwhile: it cannot hold a socket (%s).", self._folder, error)
        return self

    def listen(self, listener: socket.socket | None = None, api_key: str | None = None) -> str:
        """Takes what `bind` gave for this key, or else a free port on loopback. Returns the URL."""
        listener = listener or bind()
        host, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        self._start(Guard(self._app, api_key, loopback=address.is_loopback), listener)
        name = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
        return f"http://{name}:{port}"

    def __exit__(self, *exception: object) -> None:
        with self._opened:
            try:
                self._stop(force=False)
            except KeyboardInterrupt:
                self._stop(force=True)

    def _start(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=_HEADERS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        server, stopped = uvicorn.Server(config), threading.Event()

        def run() -> None:
            try:
                server.run([listener])
            finally:
                stopped.set()

        self._running[server] = stopped
        threading.Thread(target=run, name="ragcache-server", daemon=True).start()

    def _stop(self, *, force: bool) -> None:
        for server in self._running:
            server.should_exit, server.force_exit = True, force
        for stopped in self._running.values():
            while not stopped.wait(0.2):  # in steps, or a signal that another thread was handed would wait too
                pass
