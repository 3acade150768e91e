"""The Unix socket on which a folder's owner serves other processes. Only the owner's user can reach it."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DOOR = Path("owner/socket")
"""Inside the knowledge base's folder."""


@contextmanager
def address(folder: Path) -> Iterator[str]:
    """A short name for the socket: an address holds about 100 bytes, which a folder's path may exceed."""
    with tempfile.TemporaryDirectory() as private:
        link = Path(private, DOOR)
        link.parent.symlink_to(folder.absolute() / DOOR.parent)
        yield str(link)


@contextmanager
def opened(folder: Path) -> Iterator[socket.socket]:
    """Listens in a folder whose lock the caller holds."""
    door = folder / DOOR
    door.parent.mkdir(mode=0o700, exist_ok=True)
    door.parent.chmod(0o700)
    door.unlink(missing_ok=True)  # left by an owner that was killed
    with address(folder) as name:
        listener = socket.create_server(name, family=socket.AF_UNIX)
    try:
        yield listener
    finally:
        listener.close()
        door.unlink(missing_ok=True)


def answers(folder: Path) -> bool:
    if not (folder / DOOR).is_socket():
        return False
    with address(folder) as name, socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(name) == 0
