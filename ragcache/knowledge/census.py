"""A knowledge base's status. Starting Qdrant takes over a second, so a closed folder keeps the counts it needs."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ragcache.errors import LockedError
from ragcache.knowledge.binding import Binding
from ragcache.knowledge.folder import Folder, is_knowledge_base
from ragcache.knowledge.names import DEFAULT_COLLECTION
from ragcache.knowledge.opening import read_settings
from ragcache.knowledge.records import KVStatus, Status


class Census(BaseModel):
    """What a collection holds."""

    documents: int = 0
    chunks: int = 0
    spans: set[str] = set()
    embedder: str | None = None

    def save(self, folder: Folder) -> None:
        with folder.state() as state:
            state.execute("REPLACE INTO census VALUES (1, ?)", [self.model_dump_json()])

    def status(self, folder: Folder, binding: Binding) -> Status:
        held = binding.held()
        coverage = len(self.spans & held.keys()) / len(self.spans) if self.spans else 1.0
        with folder.state() as state:
            (loose,) = state.execute("SELECT count(*) FROM loose").fetchone()
        return Status(
            documents=self.documents,
            chunks=self.chunks,
            loose_spans=loose,
            kv=KVStatus(len(held), sum(held.values()), binding.engine.room(), coverage),
            model=folder.manifest.model,
            embedder=self.embedder,
            collection=folder.manifest.collection or DEFAULT_COLLECTION,
        )


def quick_status(path: Path, **arguments: Any) -> Status | None:
    """None where only an open knowledge base can tell: its Qdrant is elsewhere, it is in use, or it was cut short."""
    settings = read_settings(arguments)
    with ExitStack() as stack:
        if not is_knowledge_base(path):
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            folder = stack.enter_context(closing(Folder(path)))
        except LockedError:
            return None
        if settings.qdrant or settings.collection or folder.manifest.qdrant or folder.unfinished:
            return None
        with folder.state() as state:
            saved = state.execute("SELECT json FROM census").fetchone()
        if not saved and (path / "qdrant").exists():
            return None
        binding = Binding(folder, settings, None, switch_model=False)
        stack.callback(binding.engine.close)
        return (Census.model_validate_json(saved[0]) if saved else Census()).status(folder, binding)
