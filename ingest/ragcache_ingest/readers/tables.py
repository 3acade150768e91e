"""Tables as text in which every row names its columns, so that a row can be read in any chunk."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, zip_longest
from typing import NamedTuple

from ragcache.knowledge.headings import outside_fences
from ragcache_ingest.readers.base import join

_MOST_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_RULE = re.compile(r" {0,3}\|?(?: *+:?-++:? *+\|)++(?: *+:?-++:?)? *+")
_CELL_WALL = re.compile(r"(?<!\\)\|")


class Table(NamedTuple):
    titles: list[str]
    """The lines above the column names."""
    rows: Iterator[str]


def read_table(grid: Iterable[list[str]], *, has_header: bool = True) -> Table:
    """Empty rows and the empty columns on the left do not count. Titles above the column names are set apart."""
    rows = [_trimmed([" ".join(cell.split()) for cell in row]) for row in grid]
    if not any(rows):
        return Table([], iter(()))
    margin = min(next(index for index, cell in enumerate(row) if cell) for row in rows if row)
    rows = [row[margin:] for row in rows]
    first = _first_full_row(rows)
    titles = [" ".join(filter(None, row)) for row in rows[:first] if row]
    header, *body = (row for row in rows[first:] if row)
    if not has_header or not body or all(_NUMBER.fullmatch(cell) for cell in header):
        return Table(titles, (" | ".join(row) for row in (header, *body)))
    if _is_grouped(header, body):
        header = _grouped_names(header, body.pop(0))
    return Table(titles, (_named(header, row) for row in body))


def _trimmed(row: list[str]) -> list[str]:
    while row and not row[-1]:
        row.pop()
    return row


def _first_full_row(rows: list[list[str]]) -> int:
    """A title is at most half as wide as the table, or narrower than it with an empty row below."""
    widths = Counter(len(row) for row in rows if row)
    width = max(widths, key=lambda width: widths[width] * width)
    for index, (row, below) in enumerate(zip_longest(rows[:_MOST_TITLE_ROWS], rows[1:_MOST_TITLE_ROWS])):
        if len(row) >= width or (len(row) > width / 2 and below):
            return index
    return next(index for index, row in enumerate(rows) if row)


def _is_grouped(top: list[str], body: list[list[str]]) -> bool:
    """Whether the top row only names groups of columns: it has gaps, which the next row fills with words."""
    below = body[0]
    named = sum(map(bool, top))
    corner = not top[0]  # empty above a column of labels, in any table
    if len(body) < 2 or named + corner >= len(below) or not all(map(any, zip_longest(top, below))):
        return False
    return not _has_number(below) and (_has_number(body[1]) or named * 2 <= len(below))


def _has_number(row: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, row))


def _grouped_names(top: list[str], below: list[str]) -> list[str]:
    names, group = [], ""
    for above, name in zip_longest(top, below, fillvalue=""):
        group = above or group
        names.append(name if name == group else f"{group} {name}".strip())
    return names


def _named(header: list[str], row: list[str]) -> str:
    cells = zip_longest(header[: len(row)], row)
    return join((f"{name}: {value}" if name else value for name, value in cells if value), "; ")


def flatten_tables(markdown: str) -> str:
    """Rewrite each pipe table outside fenced code as one paragraph a row."""
    if "|" not in markdown:
        return markdown
    return join((_flatten(part) if prose else part for part, prose in outside_fences(markdown)), "")


def _flatten(prose: str) -> str:
    return join(_flattened_lines(prose.split("\n")), "\n")


def _flattened_lines(lines: list[str]) -> Iterator[str]:
    for piped, group in groupby(lines, key=lambda line: "|" in line):
        block = list(group)
        if not piped or len(block) < 2 or not _RULE.fullmatch(block[1]):
            yield from block
            continue
        header, *body = map(_cells, (block[0], *block[2:]))
        # Two columns with no names above them are labels and their values.
        titles, rows = read_table([header, *body], has_header=any(header) or len(header) != 2)
        yield join(row for part in (titles, rows) for row in part)


def _cells(line: str) -> list[str]:
    cells = _CELL_WALL.split(line.strip().removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return [cell.strip().replace("\\|", "|") for cell in cells]
