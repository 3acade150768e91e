"""JSON and JSON Lines: a paragraph for each record, and a line for each value, which names its keys."""

import json
from collections.abc import Iterator
from typing import Any

from ragcache_ingest.readers.base import Reading, UnreadableFileError, decode, join, tidy


def read_json(data: bytes) -> Reading:
    text = decode(data)
    return Reading(tidy(join(_paragraphs(_parse(text, 0), ""))) if text.strip() else "")


def read_json_lines(data: bytes) -> Reading:
    records = (_parse(line, index) for index, line in enumerate(decode(data).split("\n")) if line.strip())
    return Reading(tidy(join(_record(record, "") for record in records)))


def _parse(text: str, lines_before: int) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str, strict=False)
    except json.JSONDecodeError as error:
        line = lines_before + error.lineno
        raise UnreadableFileError(f"It is broken: line {line} is not valid JSON ({error.msg}). Mend it.") from None


def _paragraphs(value: Any, path: str) -> Iterator[str]:
    if _is_table(value):
        yield from (_record(item, path) for item in value)
    elif isinstance(value, dict):
        nested = {key: item for key, item in value.items() if isinstance(item, dict) or _is_table(item)}
        if own := _record({key: item for key, item in value.items() if key not in nested}, path):
            yield own
        for key, item in nested.items():
            yield from _paragraphs(item, _under(path, key))
    else:
        yield _record(value, path)


def _record(value: Any, path: str) -> str:
    return join(_lines(value, path), "\n")


def _lines(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _lines(item, _under(path, key))
    elif _is_table(value):
        for item in value:
            yield from _lines(item, path)
    elif shown := ", ".join(map(_shown, value)) if isinstance(value, list) else _shown(value):
        yield f"{path}: {shown}" if path else shown


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)


def _under(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _shown(value: str | bool | None) -> str:
    return value if isinstance(value, str) else json.dumps(value)
