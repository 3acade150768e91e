"""Sample files, made by the libraries that people make them with."""

import io

import docx
import fpdf
import openpyxl
import pptx
from PIL import Image

ROWS = [["Part", "Town", "Price"], ["Cleat", "Malmö", "12"], ["Défense", "Besançon", "7"]]
NAMED_ROWS = "Part: Cleat; Town: Malmö; Price: 12\n\nPart: Défense; Town: Besançon; Price: 7"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def _saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def pdf(*pages, password=None, padding=0):
    """A page that is None holds only a picture. `padding` is bytes of compressed blank space in the last."""
    document = fpdf.FPDF()
    document.set_font("helvetica")
    for text in pages:
        document.add_page()
        if text is None:
            document.image(Image.new("L", (8, 8)))
        else:
            document.multi_cell(0, text=text)
    if padding:
        document.pages[document.page].contents += b" " * padding
    if password:
        document.set_encryption(owner_password=password, user_password=password)
    return bytes(document.output())


def _fill(table):
    for row, values in zip(table.rows, ROWS, strict=True):
        for cell, value in zip(row.cells, values, strict=True):
            cell.text = value


def word():
    document = docx.Document()
    document.add_heading("Parts & prices")
    document.add_paragraph("# is not a heading, and snake_case * stays [as] it is.")
    _fill(document.add_table(3, 3))
    document.add_heading("Delivery", 2)
    document.add_paragraph("Within a week.")
    return _saved(document)


def slides():
    deck = pptx.Presentation()
    first, second = (deck.slides.add_slide(deck.slide_layouts[5]) for _ in range(2))
    first.shapes.title.text, second.shapes.title.text = "Parts & prices", "Delivery"
    _fill(first.shapes.add_table(3, 3, 0, 2_000_000, 6_000_000, 2_000_000).table)
    second.notes_slide.notes_text_frame.text = "Within a week."
    return _saved(deck)


def workbook(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return _saved(book)
