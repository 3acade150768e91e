"""A program of its own: takes a PDF on standard input, and prints a line of JSON for each page.

A small PDF can unpack to any size, and PDFium has no limit for that, so the system sets one. A page is its text and
whether it holds a picture. The arguments are the limits: bytes of memory, seconds, pages and characters.
"""

import json
import sys
from contextlib import closing

import pypdfium2
from pypdfium2 import raw

ENCRYPTED, TOO_MANY_PAGES, TOO_MUCH_TEXT = 3, 4, 5
"""Exit statuses."""


def main(memory: int, seconds: int, pages: int, characters: int) -> int | str:
    if sys.platform == "linux":
        import resource

        for kind, limit in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_CORE, 0)):
            ceiling = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling), ceiling))
    try:
        document = pypdfium2.PdfDocument(sys.stdin.buffer.read())
    except pypdfium2.PdfiumError as error:
        return ENCRYPTED if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY) else str(error)
    if len(document) > pages:
        return TOO_MANY_PAGES
    for index in range(len(document)):
        with closing(document[index]) as page, closing(page.get_textpage()) as layer:
            text = layer.get_text_bounded()
            if (characters := characters - len(text)) < 0:
                return TOO_MUCH_TEXT
            print(json.dumps([text, any(True for _ in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))]))
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
