"""HTML, as Markdown without links, images and scripts."""

from collections.abc import Iterator

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

from ragcache_ingest.readers.base import Reading, UnreadableFileError, decode, join, tidy
from ragcache_ingest.readers.markdown import by_heading
from ragcache_ingest.readers.tables import read_table

MAX_TAGS = 500_000
MAX_TABLE_CELLS = 2_000_000

_HASH = "\ufdd0"  # a code point that no text uses, for a "#" that opens no heading
_LONG_LIST = 200
_NOT_CONTENT = ["script", "style", "template", "nav", "svg"]
_TABLE_PARTS = ["thead", "tbody", "tfoot", "tr", "td", "th"]
_PAGE_PARTS = ["table", "pre", "h1", "h2", "h3", "h4", "h5", "h6"]


def read(data: bytes) -> Reading:
    if data.count(b"<") > MAX_TAGS:
        raise UnreadableFileError(f"It is too large, over the limit of {MAX_TAGS:,} tags: split the file.")
    soup = BeautifulSoup(decode(data), "lxml")
    for element in soup.find_all(_NOT_CONTENT):
        element.clear()
    for table in reversed(soup.find_all("table")):  # inner tables first
        _rewrite(table, soup)
    for numbered in soup.find_all("ol"):
        _number_if_long(numbered)
    markdown = _Converter(heading_style="atx", strip=["a", "img"]).convert_soup(soup)
    return by_heading(tidy(markdown).strip(), lambda text: text.replace(_HASH, "#"))


class _Converter(MarkdownConverter):
    def escape(self, text: str, parent_tags: set[str]) -> str:
        return text.replace("#", _HASH)


def _number_if_long(numbered: Tag) -> None:
    """markdownify numbers an item by counting all before it, which takes minutes for a long list."""
    if len(numbered.contents) > _LONG_LIST:
        numbered.name = "ul"
        for number, item in enumerate(numbered.find_all("li", recursive=False), _number(numbered, "start")):
            item.insert(0, f"{number}. ")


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
            rows, text = _number(cell, "rowspan"), cell.get_text(" ", strip=True)
            for offset in range(min(_number(cell, "colspan"), 1000)):
                row[column + offset] = "" if offset else text
                if rows > 1:
                    carried[column + offset] = row[column + offset], rows - 1
            if cells + len(row) > MAX_TABLE_CELLS:
                raise UnreadableFileError(f"A table is over the limit of {MAX_TABLE_CELLS:,} cells: split it.")
        width = max(row, default=-1) + 1
        cells += width
        yield [row.get(column, "") for column in range(width)]


def _number(element: Tag, attribute: str) -> int:
    value = str(element.get(attribute, "")).strip()
    return max(1, int(value[:9])) if value.isdecimal() else 1
