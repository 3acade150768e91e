"""One reader for each kind of file, chosen by its name."""

from collections.abc import Callable

from ragcache.knowledge.records import Document
from ragcache.knowledge.validation import MAX_TEXT_BYTES
from ragcache_ingest.readers import delimited, html, markdown, office, pdf, structured, text
from ragcache_ingest.readers.base import Reading, UnreadableFileError, too_much_text

__all__ = ["MAX_FILE_BYTES", "UnreadableFileError", "check_file", "format_of", "read_file"]

MAX_FILE_BYTES = 100 * 2**20
MAX_PLAIN_FILE_BYTES = 2 * MAX_TEXT_BYTES
"""For all but PDF and Office files. It leaves room for UTF-16 and for markup."""

_SOURCE_CODE = """
    bash bat c cc cfg cjs clj cmake conf cpp cs css cu cuh cxx dart ex exs go gradle graphql groovy h hpp hs ini java jl
    js jsx kt kts lua m mjs php pl properties proto ps1 py pyi r rb rs scala scss sh sql svelte swift tex tf toml ts
    tsx vue xml yaml yml zig zsh dockerfile makefile
"""
_FORMATS: dict[str, tuple[str, Callable[[bytes], Reading]]] = {
    extension: (name, reader)
    for name, extensions, reader in (
        ("pdf", "pdf", pdf.read),
        ("docx", "docx", office.read_docx),
        ("pptx", "pptx", office.read_pptx),
        ("xlsx", "xlsx", office.read_xlsx),
        ("html", "html htm xhtml", html.read),
        ("markdown", "md markdown mdx", markdown.read),
        ("rst", "rst rest", text.read_rst),
        ("text", "txt text log adoc org readme license changelog", text.read_plain),
        ("code", _SOURCE_CODE, text.read_plain),
        ("csv", "csv tsv", delimited.read),
        ("json", "json", structured.read_json),
        ("jsonl", "jsonl ndjson", structured.read_json_lines),
    )
    for extension in extensions.split()
}
_PACKED = {"pdf", "docx", "pptx", "xlsx"}


def _extension(name: str) -> str:
    """Or the whole name, for such as `Makefile`."""
    return name.rpartition("/")[2].rpartition(".")[2].lower()


def format_of(name: str) -> str | None:
    """None if no reader takes a file of this name."""
    found = _FORMATS.get(_extension(name))
    return found[0] if found else None


def check_file(name: str, size: int) -> None:
    """Refuse a file by its name and size alone, before it is read."""
    kind = format_of(name)
    if kind is None:
        raise UnreadableFileError("No reader takes this kind of file: save it as PDF, DOCX, XLSX, HTML or text.")
    limit = MAX_FILE_BYTES if kind in _PACKED else MAX_PLAIN_FILE_BYTES
    if size > limit:
        raise UnreadableFileError(f"It is too large, over the limit of {limit >> 20} MiB: split the file.")


def read_file(name: str, data: bytes) -> Document:
    """The document in a file, with `name` as its id. Touches neither disk nor network; thread-safe.

    Raises `UnreadableFileError` for a file that is unsupported, too large, scanned, encrypted or broken.
    """
    check_file(name, len(data))
    kind, reader = _FORMATS[_extension(name)]
    try:
        reading = reader(data)
    except UnreadableFileError:
        raise
    except Exception as error:  # parsers fail on damaged input in ways of their own
        reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise UnreadableFileError(f"It is broken, or not {kind} ({reason}): repair it or save it again.") from error
    if len(reading.text.encode()) > MAX_TEXT_BYTES:
        raise too_much_text()
    return Document(name, reading.text, {"format": kind, **reading.metadata}, reading.sections)
