"""A knowledge base's folder: its lock, its manifest, and a small database of this process's own state."""

import sqlite3
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from ragcache.errors import InputError, LockedError, StorageError
from ragcache.knowledge.names import FORMAT, MANIFEST_FILE, STATE_FILE, check_format

_SCHEMA = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS loose (span TEXT PRIMARY KEY, text TEXT NOT NULL, used REAL NOT NULL);
CREATE INDEX IF NOT EXISTS loose_by_use ON loose (used);
CREATE TABLE IF NOT EXISTS orphans (span TEXT PRIMARY KEY, since REAL NOT NULL);
CREATE TABLE IF NOT EXISTS pending (document TEXT NOT NULL, points TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS census (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
"""


class Manifest(BaseModel, frozen=True):
    """What a knowledge base remembers. It holds no credentials."""

    format: int = FORMAT
    tenant: str = Field(default_factory=lambda: str(uuid.uuid4()))
    model: str | None = None
    backends: tuple[str, ...] = ()
    """Every backend that has stored KV for it, and so must hear of an erasure."""
    shared_store: str | None = None
    """Remembered so that an erasure reaches it, whoever asks for one."""
    qdrant: str | None = None
    """Where Qdrant is, if not in this folder."""
    collection: str | None = None


@contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"{path} cannot be used ({reason}): check its free space and permissions.") from error


def is_knowledge_base(path: Path) -> bool:
    """Raises StorageError for a folder that cannot be read, which `Path.exists` would take for an empty one."""
    with storage_errors(path), suppress(FileNotFoundError, NotADirectoryError):
        (path / STATE_FILE).stat()
        return True
    return False


class Folder:
    """Thread-safe. Holds the folder's lock from construction to `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unfinished = path / "unfinished"
        self._state_lock = threading.Lock()
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file: a knowledge base needs a folder.")
        with storage_errors(path):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = FileLock(path / "ragcache.lock", thread_local=False)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise LockedError(
                    f"The knowledge base {path} is open elsewhere: close it there, or use another folder."
                ) from None
            try:
                self.manifest = self._read_manifest()
                (path / STATE_FILE).touch(mode=0o600)  # the folder may be an existing one that others can read
                self._state = sqlite3.connect(path / STATE_FILE, check_same_thread=False)
                self._state.executescript(_SCHEMA)
            except BaseException:
                self._lock.release()
                raise

    def _read_manifest(self) -> Manifest:
        file = self.path / MANIFEST_FILE
        if not file.exists():
            return Manifest()
        try:
            manifest = Manifest.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise StorageError(f"{file} is damaged: restore it, or delete it and ingest again.") from error
        check_format(manifest.format, self.path)
        return manifest

    def save(self, manifest: Manifest) -> None:
        """Replace the manifest in one step."""
        with storage_errors(self.path):
            draft = self.path / f"{MANIFEST_FILE}.new"
            draft.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
            draft.replace(self.path / MANIFEST_FILE)
        self.manifest = manifest

    @contextmanager
    def state(self) -> Iterator[sqlite3.Connection]:
        """One transaction on the state database."""
        with self._state_lock, storage_errors(self.path), self._state:
            yield self._state

    @property
    def unfinished(self) -> bool:
        """Set from the first write until a clean close: KV may have no owner, and the census may be out of date."""
        return self._unfinished.exists()

    @unfinished.setter
    def unfinished(self, value: bool) -> None:
        with storage_errors(self.path):
            if value:
                self._unfinished.touch()
            else:
                self._unfinished.unlink(missing_ok=True)

    def close(self) -> None:
        with self._state_lock:
            self._state.close()
        self._lock.release()
