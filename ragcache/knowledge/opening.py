"""From the arguments that a knowledge base is opened with, to its settings."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ragcache.errors import InputError
from ragcache.settings import Settings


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
