"""A model's profile: what `auto` does on it. `ragcache calibrate` writes one into the knowledge base's folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ragcache.errors import InputError
from ragcache.fusion.plan import Recipe
from ragcache.store.keys import digest

logger = logging.getLogger(__name__)

PROFILE_FILE = "profile.json"
SHIPPED = Path(__file__).with_name("profiles")


class Setting(BaseModel):
    """What one share of recomputed tokens gave on held-out questions, with the 95% interval."""

    ratio: float
    questions: int
    kl: float
    kl_low: float
    kl_high: float

    def meets(self, target: float) -> bool:
        """A few answers make most of the mean, so it counts only once the interval rules out twice the target."""
        return self.kl <= target and self.kl_high <= 2 * target


class Profile(BaseModel):
    format: Literal[1] = 1
    model: str
    binding: str
    """`binding` of the model that it was made for."""
    target_kl: float
    curve: list[Setting]
    recipe: Recipe

    def save(self, folder: Path) -> Path:
        draft = folder / f"{PROFILE_FILE}.new"
        draft.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
        return draft.replace(folder / PROFILE_FILE)


def binding(weights: str, setup: str, lead_in: Sequence[int]) -> str:
    """Leaves out the dtype and the backend, so that one profile serves them all."""
    return digest(weights, setup, list(lead_in))


def find_profile(folder: Path, wanted: str) -> Profile | None:
    """The folder's own profile, or else a shipped one, if it was made for this model."""
    own = folder / PROFILE_FILE
    for path in [*([own] if own.exists() else []), *sorted(SHIPPED.glob("*.json"))]:
        try:
            profile = Profile.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise InputError(f"{path} is not a profile that this version reads. Delete it, and calibrate.") from error
        if profile.binding == wanted:
            return profile
        if path == own:
            logger.warning("%s was made for other weights, and is not used. Run `ragcache calibrate` again.", own)
    return None
