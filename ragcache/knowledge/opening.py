"""From what the caller asked for and what the folder remembers, to settings and a collection."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from qdrant_client import QdrantClient

from ragcache.errors import InputError
from ragcache.knowledge.collection import Collection
from ragcache.knowledge.folder import Folder
from ragcache.knowledge.qdrant import Qdrant
from ragcache.settings import Settings

DEFAULT_COLLECTION = "ragcache"
_BORROWED_CLIENT = "(client)"


def read_settings(arguments: dict[str, Any]) -> Settings:
    """Arguments that are None count as left out. Folders become absolute, since they are remembered."""
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in arguments.items()
        if value is not None
    }
    try:
        settings = Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            raise InputError(
                f"There is no setting {first['loc'][0]}: use {', '.join(Settings.model_fields)}."
            ) from None
        raise InputError(f"The setting {first['loc'][0]} is wrong: {first['msg']}.") from None
    places = {name: getattr(settings, name) for name in ("model", "embedder", "qdrant")}
    folders = {name: str(Path(place).resolve()) for name, place in places.items() if place and os.path.isdir(place)}  # noqa: PTH112
    return settings.model_copy(update=folders)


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
