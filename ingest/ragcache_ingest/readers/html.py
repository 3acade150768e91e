"""HTML, as Markdown without links, images and scripts."""

from collections.abc import Iterator

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

from ragcache.knowledge.headings import heading_sections
from ragcache_ingest.readers.base import Reading, UnreadableFileError, decode, join, tidy
from ragcache_ingest.readers.tables import read_table

MAX_TABLE_CELLS = 2_000_000

_NOT_CONTENT = ["script", "style", "template", "nav", "svg"]
_TABLE_PARTS = ["thead", "tbody", "tfoot", "tr", "td", "th"]
_PAGE_PARTS = ["table", "pre", "h1", "h2", "h3", "h4", "h5", "h6"]


def read(data: bytes) -> Reading:
    soup = BeautifulSoup(decode(data), "lxml")
    for element in soup.find_all(_NOT_CONTENT):
        element.clear()
    for table in reversed(soup.find_all("table")):  # inner tables first
        _rewrite(table, soup)
    converter = MarkdownConverter(
        heading_style="atx", strip=["a", "img"], escape_underscores=False, escape_asterisks=False
    )
    text = tidy(converter.convert_soup(soup)).strip()
    return Reading(text, heading_sections(text))


def _rewrite(table: Tag, soup: BeautifulSoup) -> None:
    """A table of data becomes one paragraph a row. One that lays out the page becomes plain blocks."""
    if table.find([*_PAGE_PARTS, "section"]):
        for part in table.find_all(_TABLE_PARTS):
            part.name = "div"
    else:
        grid = list(_grid(table))
        first = table.find("tr")
        named = max(map(len, grid), default=0) != 2 or bool(table.thead or (first and first.th and not first.td))
        titles, rows = read_table(grid, has_header=named)
        caption = [table.caption.get_text(" ", strip=True)] if table.caption else []
        lines = join(line for part in (caption, titles, rows) for line in part).split("\n\n")
        table.clear()
        table.extend([soup.new_tag("p", string=line) for line in lines])
    table.name = "section"


def _grid(table: Tag) -> Iterator[list[str]]:
    """A cell that spans rows is repeated in each; one that spans columns stands in the first."""
    carried: dict[int, tuple[str, int]] = {}  # by column: a text, and the rows that it still covers
    cells = 0
    for line in table.find_all("tr"):
        row = {column: text for column, (text, _) in carried.items()}
        carried = {column: (text, rows - 1) for column, (text, rows) in carried.items() if rows > 1}
        column = 0
        for cell in line.find_all(["td", "th"], recursive=False):
            while column in row:
                column += 1
            rows, text = _span(cell, "rowspan"), cell.get_text(" ", strip=True)
            for offset in range(_span(cell, "colspan")):
                row[column + offset] = "" if offset else text
                if rows > 1:
                    carried[column + offset] = row[column + offset], rows - 1
            if cells + len(row) > MAX_TABLE_CELLS:
                raise UnreadableFileError(f"A table is over the limit of {MAX_TABLE_CELLS:,} cells: split it.")
        width = max(row, default=-1) + 1
        cells += width
        yield [row.get(column, "") for column in range(width)]


def _span(cell: Tag, attribute: str) -> int:
    value = str(cell.get(attribute, "")).strip()
    return max(1, min(int(value[:6]), 1000)) if value.isdecimal() else 1
