"""What a sync did. `dataclasses.asdict` turns it into JSON."""

from dataclasses import dataclass, field


@dataclass
class Counts:
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    removed: int = 0
    failed: int = 0


@dataclass(frozen=True)
class Problem:
    path: str
    reason: str


@dataclass
class SyncReport:
    documents: Counts = field(default_factory=Counts)
    unsupported: int = 0
    """Files passed over because no reader takes their kind."""
    computed_chunks: int = 0
    computed_tokens: int = 0
    computed_bytes: int = 0
    cold_chunks: int = 0
    """Chunks left without KV because it did not fit the disk budget."""
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    """Files of which a part could not be read."""
    planned: dict[str, str] = field(default_factory=dict)
    """In a dry run: `add`, `update` or `remove`, by document id."""

    def fail(self, path: str, reason: str | Exception) -> None:
        if isinstance(reason, OSError):
            reason = f"It cannot be read ({reason.strerror}): what was indexed from it stays."
        self.errors.append(Problem(printable(path), printable(str(reason))))
        self.documents.failed += 1


def printable(path: str) -> str:
    """A file name's bytes that are not UTF-8, spelled out."""
    return path if path.isascii() else path.encode(errors="backslashreplace").decode()
