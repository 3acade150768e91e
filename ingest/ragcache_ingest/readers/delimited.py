"""CSV and TSV, with whichever separator they were saved."""

import csv
import io
import re
from collections import Counter
from itertools import chain

from ragcache.knowledge.headings import MAX_HEADING_CHARS
from ragcache.knowledge.validation import MAX_TEXT_BYTES
from ragcache_ingest.readers.base import Reading, UnreadableFileError, decode, join
from ragcache_ingest.readers.tables import read_table

_SEPARATORS = "\t;,|"
_SAMPLE_CHARS = 2**16
_EXCEL_HINT = re.compile(r"sep=(.)\n")

csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))


def read(data: bytes) -> Reading:
    text = decode(data)
    if hint := _EXCEL_HINT.match(text):
        separator, text = hint[1], text[hint.end() :]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _regularity(text[:_SAMPLE_CHARS], candidate))
    # In tab-separated files a quotation mark is often just that.
    lines = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=separator != "\t")
    try:
        titles, rows = read_table(lines)
    except csv.Error as error:
        raise UnreadableFileError(
            f"It is broken at or before line {lines.line_num} ({error}): mend its quotes."
        ) from None
    title = " ".join(titles)
    if len(title) > MAX_HEADING_CHARS:
        return Reading(join(chain(titles, rows)))
    return Reading(join(rows), metadata={"heading": title} if title else {})


def _regularity(sample: str, separator: str) -> tuple[int, int, bool]:
    """How many rows the separator cuts into the same number of cells, and that number.

    `csv.Sniffer` gives up on a title row, and takes decimal commas for separators.
    """
    rows = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
    widths = Counter(len(row) for row in rows if row)
    count, width = max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))
    if count * 2 <= widths[1]:
        count = width = 0  # one column, in which the character merely occurs
    return count, width, not count and separator == ","
