"""Metadata filters, as dicts, turned into Qdrant's."""

from collections.abc import Mapping
from datetime import date
from math import isfinite
from typing import Any

from pydantic import ValidationError
from qdrant_client import models

from ragcache.errors import InputError
from ragcache.knowledge.validation import clean_text

MetadataFilter = Mapping[str, Any] | models.Filter

_BOUNDS = {"gt", "gte", "lt", "lte"}


def matching(key: str, values: list[str]) -> models.FieldCondition:
    """The condition that a payload field holds one of `values`."""
    return models.FieldCondition(key=key, match=models.MatchAny(any=values))


def metadata_path(key: str, *, flat: bool = False) -> str:
    """Where a metadata key is in the payload. Dots reach into nested dicts."""
    parts = key.split(".") if isinstance(key, str) else [""]
    if not all(parts) or '"' in key or "\\" in key:
        raise InputError(f"{key!r} cannot be filtered on: use a metadata key without quotes or backslashes.")
    quoted = [part if part.isascii() and part.isidentifier() else f'"{clean_text(part)}"' for part in parts]
    return ".".join(quoted if flat else ["metadata", *quoted])


def to_qdrant(filter: MetadataFilter | None, *, flat: bool, id_path: str) -> list[models.Condition]:
    """The conditions that a hit must all meet.

    A key's value is a value to equal, a list of such, None for "not set", or bounds such as `{"gte": 2020}`.
    The key `document_id` stands for `id_path`.
    """
    if filter is None:
        return []
    if isinstance(filter, models.Filter):
        return [filter]
    if not isinstance(filter, Mapping):
        raise InputError('A filter must be a dict such as {"team": "hr"}, or a Qdrant Filter.')
    return [
        _condition(key, id_path if key == "document_id" else metadata_path(key, flat=flat), wanted)
        for key, wanted in filter.items()
    ]


def _condition(key: str, path: str, wanted: Any) -> models.Condition:
    match wanted:
        case None:
            return models.IsEmptyCondition(is_empty=models.PayloadField(key=path))
        case str():
            return models.FieldCondition(key=path, match=models.MatchValue(value=clean_text(wanted)))
        case date():
            return _condition(key, path, wanted.isoformat())
        case int() if isinstance(wanted, bool) or 2**53 < abs(wanted) < 2**63:
            return models.FieldCondition(key=path, match=models.MatchValue(value=wanted))
        case int() | float() if abs(wanted) < 2**63:  # a match would tell 2 from 2.0
            return models.FieldCondition(key=path, range=models.Range(gte=wanted, lte=wanted))
        case list() | tuple() | set() if all(isinstance(one, str) for one in wanted):
            return matching(path, [clean_text(one) for one in wanted])
        case list() | tuple() | set() if not any(isinstance(one, list | tuple) for one in wanted):
            return models.Filter(should=[_condition(key, path, one) for one in wanted])
        case Mapping() if wanted and wanted.keys() <= _BOUNDS and (bounds := _range(wanted)):
            return models.FieldCondition(key=path, range=bounds)
    raise InputError(
        f"The filter on {key!r} is not understood: give a value, a list of values, "
        'or bounds on numbers or ISO dates such as {"gte": 2020, "lt": 2025}.'
    )


def _range(bounds: Mapping[str, Any]) -> models.Range | models.DatetimeRange | None:
    try:
        if all(isinstance(bound, int | float) and isfinite(bound) for bound in bounds.values()):
            return models.Range(**bounds)
        if all(isinstance(bound, date) or (isinstance(bound, str) and "-" in bound[1:]) for bound in bounds.values()):
            return models.DatetimeRange(**bounds)
    except (ValidationError, OverflowError):
        pass
    return None
