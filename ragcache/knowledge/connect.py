"""Finds a knowledge base's collection, from what the caller asked for and what the folder remembers."""

from pathlib import Path

from qdrant_client import QdrantClient

from ragcache.errors import InputError
from ragcache.knowledge.collection import Collection
from ragcache.knowledge.folder import Folder
from ragcache.knowledge.names import DEFAULT_COLLECTION
from ragcache.knowledge.qdrant import Qdrant
from ragcache.settings import Settings

_BORROWED_CLIENT = "(client)"


def open_collection(folder: Folder, settings: Settings, client: QdrantClient | None) -> Collection:
    """Connect, and note the place in the folder's manifest, which is saved with the first write."""
    manifest = folder.manifest
    place = _BORROWED_CLIENT if client else settings.qdrant or manifest.qdrant
    name = settings.collection or manifest.collection or DEFAULT_COLLECTION
    if manifest.collection and (name != manifest.collection or bool(place) != bool(manifest.qdrant)):
        raise InputError(
            f"{folder.path} belongs to the collection {manifest.collection} in {manifest.qdrant or 'its own Qdrant'}: "
            "use another folder for another collection."
        )
    if not name.isprintable() or name.strip(".") == "" or set(name) & set('<>:"/\\|?*#'):
        raise InputError(f"{name!r} cannot name a collection: use letters, digits, - and _.")
    qdrant = Qdrant(client, borrowed=True) if client else _connect(folder.path, place, settings)
    folder.manifest = manifest.model_copy(update={"qdrant": place, "collection": name})
    return Collection(qdrant, name)


def _connect(folder: Path, place: str | None, settings: Settings) -> Qdrant:
    if place is None:
        (folder / "qdrant").mkdir(mode=0o700, exist_ok=True)
        return Qdrant.in_folder(folder / "qdrant")
    if place == _BORROWED_CLIENT:
        raise InputError(f"{folder} was used with a Qdrant client: pass that client or its URL as `qdrant`.")
    if place.startswith(("http://", "https://")):
        if "@" in place or "?" in place:
            raise InputError("Keep credentials out of Qdrant's URL: set RAGCACHE_QDRANT_API_KEY instead.")
        return Qdrant.at_url(place, key.get_secret_value() if (key := settings.qdrant_api_key) else None)
    if not (Path(place) / "meta.json").is_file():
        raise InputError(f"{place} is not a Qdrant folder: give one, or a URL such as http://localhost:6333.")
    return Qdrant.in_folder(Path(place))
