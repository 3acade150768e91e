"""Keys are content: whatever decides a chunk's KV is hashed into its key, so stale KV cannot be named."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

FORMAT_VERSION = 1

_ID = re.compile(r"[0-9a-f]{32}")
_SHA256 = re.compile(r"[0-9a-f]{64}")


def digest(*parts: object) -> str:
    """A 128-bit hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def span_id(text: str) -> str:
    """Names a text's KV under every model, so that erasing it needs neither a model nor a tokenizer."""
    return hashlib.sha256(text.strip().encode(errors="surrogatepass")).hexdigest()[:32]


def checked_id(value: object) -> str:
    """Raises ValueError unless `value` has the shape of a `digest`, and so is safe in a path."""
    if not isinstance(value, str) or not _ID.fullmatch(value):
        raise ValueError("an id is 32 hexadecimal digits")
    return value


@dataclass(frozen=True)
class Key:
    """Names one entry."""

    tenant: str
    span: str
    content: str

    def __post_init__(self) -> None:
        for part in (self.tenant, self.span, self.content):
            checked_id(part)

    def __str__(self) -> str:
        return f"{self.tenant}/{self.span}/{self.content}"

    @classmethod
    def derive(cls, fingerprint: str, tenant: str, span: str, lead_in: Sequence[int], tokens: Sequence[int]) -> "Key":
        return cls(tenant, span, digest(FORMAT_VERSION, fingerprint, tenant, list(lead_in), list(tokens)))


def weights_id(folder: Path) -> str:
    """Identifies a checkpoint's weights by content, wherever they lie. Raises FileNotFoundError without any."""
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} has no model*.safetensors")
    return digest(*map(_file_hash, files))


def setup_id(folder: Path) -> str:
    """Identifies a checkpoint's configuration, RoPE settings included, and its tokenizer."""
    return digest(*(_file_hash(path) for path in (folder / "config.json", folder / "tokenizer.json") if path.exists()))


def fingerprint(folder: Path, weights: str, dtype: object, *overrides: object) -> str:
    """Identifies all that decides a token's KV. `overrides` are an engine's departures from the checkpoint."""
    return digest(weights, setup_id(folder), str(dtype), *overrides)


def _file_hash(path: Path) -> str:
    blob = path.readlink() if path.is_symlink() else path  # the blob may be a link too
    if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name):  # the hub's cache names large files by hash
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
