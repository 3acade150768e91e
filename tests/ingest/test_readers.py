import io
import zipfile

import pytest

from ragcache.knowledge.cutting import cut
from ragcache_ingest import UnreadableFileError, read_file
from tests.ingest.files import NAMED_ROWS, ROWS, pdf, slides, word, workbook
from tests.knowledge.support import DATA, needs_data

CSV = "".join(",".join(row) + "\n" for row in ROWS)
PIPES = "|Part|Town|Price|\n|--|:-:|--|\n|Cleat|Malmö|12|\n|Défense|Besançon|7|"
HTML = "<table>" + "".join(f"<tr><td>{'<td>'.join(row)}" for row in ROWS) + "</table>"
PROSE = "# Fährplan\n\nDie Fähre über den Fluß fährt täglich — außer an Feiertagen.\n\nDer Preis beträgt fünf €.\n"


def read(name, content):
    return read_file(name, content if isinstance(content, bytes) else content.encode())


def chunks(name, content, key, size=1000):
    pieces = cut(read(name, content), size, lambda text: True)
    return [(piece.chunk.metadata.get(key), piece.chunk.text) for piece in pieces]


def test_a_pdf_is_read_by_page():
    assert chunks("a.pdf", pdf("One.", "", "Three."), "page") == [(1, "One."), (3, "Three.")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.docx", word()),
        ("a.pptx", slides()),
        ("a.md", f"# Parts & prices\n\n{PIPES}\n\nDelivery\n---\nWithin a week."),
        ("a.html", f"<script>x()</script><h1>Parts &amp; prices</h1>{HTML}<h2>Delivery</h2><p>Within a <a>week</a>."),
    ],
    ids=["docx", "pptx", "md", "html"],
)
def test_chunks_carry_their_heading_and_rows_their_column_names(name, content):
    (first, table), (second, prose) = chunks(name, content, "heading")
    assert (first, second) == ("Parts & prices", "Delivery")
    assert table.endswith(NAMED_ROWS)
    assert prose.endswith("Within a week.")


def test_a_word_file_keeps_characters_that_markdown_would_escape():
    assert "# is not a heading, and snake_case * stays [as] it is." in read("a.docx", word()).text


def test_a_workbook_is_read_by_sheet():
    sheets = {"Stock": ROWS, "Report": [["Spring report"], [], *ROWS]}
    assert chunks("a.xlsx", workbook(sheets), "sheet") == [
        ("Stock", f"## Stock\n\n{NAMED_ROWS}"),
        ("Report", f"## Report\n\nSpring report\n\n{NAMED_ROWS}"),
    ]
    assert chunks("a.xlsx", workbook({"Only": ROWS}), "sheet") == [("Only", NAMED_ROWS)]


def test_rest_is_read_by_heading():
    text = "=====\nTitle\n=====\n\nOne.\n\nNext\n----\n\nTwo.\n"
    assert [heading for heading, _ in chunks("a.rst", text, "heading")] == ["Title", "Next"]


@pytest.mark.parametrize("name", ["a.py", "Makefile", "notes.txt", "a.tex"])
def test_code_and_text_are_kept_as_they_are(name):
    text = "# no heading\nif a | b:\n\treturn ~{ab~}\n"
    document = read(name, text)
    assert (document.text, document.sections) == (text, [])


def test_json_values_name_their_keys():
    records = ['{"part": "Cleat", "size": {"mm": 1.50}, "tags": ["a", "b"]}', '{"part": "\\ud800", "sold": null}']
    expected = "part: Cleat\nsize.mm: 1.50\ntags: a, b\n\npart: \ufffd\nsold: null"
    assert read("a.json", f"[{','.join(records)}]").text == read("a.jsonl", "\n\n".join(records)).text == expected


def test_every_chunk_of_a_long_table_has_whole_rows():
    table = "Part,Price\n" + "".join(f"p{n},{n}\n" for n in range(300))
    rows = [row for _, text in chunks("a.csv", table, "", size=100) for row in text.split("\n\n")]
    assert rows == [f"Part: p{n}; Price: {n}" for n in range(300)]


@pytest.mark.parametrize("items", [3, 300])
def test_a_list_keeps_its_numbers(items):
    assert read("a.html", "<ol start=5>" + "<li>Oar" * items).text.endswith(f"{items + 4}. Oar")


def test_cells_that_span_rows_are_repeated():
    html = "<table><tr><th>Town<th>Part<th>Price<tr><td rowspan=2>Oban<td>Cleat<td>1<tr><td>Oar<td>2</table>"
    assert read("a.html", html).text == "Town: Oban; Part: Cleat; Price: 1\n\nTown: Oban; Part: Oar; Price: 2"


@pytest.mark.parametrize(("name", "text"), [("a.md", PROSE), ("a.csv", CSV), ("a.html", f"<p>{PROSE}</p>")])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_line_ends_and_capitals_give_the_clean_result(name, text, encoding, line_end):
    saved, clean = read(name.upper(), text.replace("\n", line_end).encode(encoding)), read(name, text)
    assert (saved.text, saved.sections, saved.metadata) == (clean.text, clean.sections, clean.metadata)


@pytest.mark.parametrize("damage", [b"\xff and on", "Café".encode("cp1252") + b" and on", "é".encode()[:1]])
def test_utf8_with_an_invalid_byte_is_refused_rather_than_garbled(damage):
    with pytest.raises(UnreadableFileError, match="UTF-8 with invalid bytes"):
        read("a.txt", PROSE.encode() + damage)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Паром отходит от причала каждое утро, если погода позволяет выйти в море.", "cp1251"),
        ("Паром отходит от причала каждое утро, если погода позволяет выйти в море.", "cp866"),
        ("如果天气允许，渡轮每天早上从码头出发，傍晚返回港口。", "gbk"),  # noqa: RUF001
        ("天気が良ければ、フェリーは毎朝桟橋から出発します。", "shift_jis"),
        ("날씨가 좋으면 여객선은 매일 아침 부두에서 출발합니다.", "euc_kr"),
        ("เรือข้ามฟากออกจากท่าเรือทุกเช้าหากสภาพอากาศเอื้ออำนวย", "tis_620"),
    ],
)
def test_older_encodings_are_not_taken_for_damaged_utf8(text, encoding):
    assert read("a.txt", text.encode(encoding)).text == text


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , "),
        CSV.replace("é", "e\u0301"),
        "sep=;\n" + CSV.replace(",", ";"),
        "Price list\n" + CSV,
        "Price list,,\n,,\n" + CSV + ",,\n\n",
        "Prices, spring\n\n" + CSV.replace(",", ";"),
        "," + CSV.replace("\n", "\n,"),
    ],
)
def test_a_table_as_spreadsheets_save_it_gives_the_clean_rows(text):
    assert read("a.csv", text).text == NAMED_ROWS


def test_an_empty_corner_does_not_make_the_first_row_a_header():
    table = "| | Free | Pro |\n|-|-|-|\n| SSO | no | yes |\n| Seats | 5 | 50 |"
    assert read("a.md", table).text == "SSO; Free: no; Pro: yes\n\nSeats; Free: 5; Pro: 50"


def test_a_header_of_two_rows_names_each_column_with_its_group():
    table = "Town,2023,,2024,\n,Spring,Autumn,Spring,Autumn\nOban,1,2,3,4\n"
    assert read("a.csv", table).text == "Town: Oban; 2023 Spring: 1; 2023 Autumn: 2; 2024 Spring: 3; 2024 Autumn: 4"
    assert read("a.csv", ",Town,Part\na,Oban,Oar\nb,Mull,Cleat\n").text.startswith("a; Town: Oban; Part: Oar\n")


@pytest.mark.parametrize(
    ("name", "content", "metadata"),
    [
        ("a.xlsx", workbook({"Stock": [["# of parts", "Town"], [3, "Oban"]]}), {"sheet": "Stock"}),
        ("a.md", "# C#\n\n|# of parts|Town|\n|-|-|\n|3|Oban|", {"heading": "C#"}),
        ("a.html", "<h1>C#</h1><p># of parts: 3; Town: Oban", {"heading": "C#"}),
    ],
    ids=["xlsx", "md", "html"],
)
def test_a_hash_in_the_text_opens_no_section(name, content, metadata):
    document = read(name, content)
    assert [section.metadata for section in document.sections] == [metadata]
    assert document.text.strip().endswith("# of parts: 3; Town: Oban")


def test_colour_codes_and_trailing_spaces_are_dropped():
    assert read("a.log", "The café is \x1b[1;32mopen\x1b[0m  \nagain.").text == "The café is open\nagain."


def test_decimal_commas_do_not_separate_cells():
    assert read("a.csv", "Part;Price\nCleat;1,50\nOar;2,25\n").text.startswith("Part: Cleat; Price: 1,50\n")


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("scan.pdf", pdf(None), "no text layer"),
        ("locked.pdf", pdf("Secret.", password="word"), "encrypted"),
        ("cut.pdf", pdf("Text.")[:200], "broken"),
        ("cut.docx", word()[:2000], "broken"),
        ("other.xlsx", zipped({"a": "b"}), "broken"),
        ("a.json", '{"a": 1,\n"b"}', "line 2"),
        ("a.jsonl", "{}\n{}\n{", "line 3"),
        ("deep.json", "[" * 100_000, "broken"),
        ("a.csv", 'a,b\n1,"2\n3,4\n', "mend its quotes"),
        ("a.txt", bytes(range(256)) * 4, "binary"),
        ("a.png", "", "No reader"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_an_unreadable_file_has_its_reason_on_one_line(name, content, reason):
    with pytest.raises(UnreadableFileError, match=reason) as caught:
        read(name, content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("limit", "name", "content"),
    [
        ("MAX_FILE_BYTES", "a.pdf", pdf("Text.")),
        ("MAX_PLAIN_FILE_BYTES", "a.md", PROSE),
        ("office.MAX_UNPACKED_BYTES", "a.docx", word()),
        ("pdf.MAX_PAGES", "a.pdf", pdf("1", "2", "3")),
        ("pdf.MAX_TEXT_BYTES", "a.pdf", pdf("Text.")),
        ("html.MAX_TAGS", "a.html", HTML),
        ("html.MAX_TABLE_CELLS", "a.html", HTML),
    ],
    ids=range(7),
)
def test_each_limit_refuses(monkeypatch, limit, name, content):
    read(name, content)
    monkeypatch.setattr(f"ragcache_ingest.readers.{limit}", 2)
    with pytest.raises(UnreadableFileError, match="over the limit"):
        read(name, content)


def test_a_small_pdf_that_unpacks_past_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr("ragcache_ingest.readers.pdf.MAX_MEMORY_BYTES", 2**26)
    assert read("a.pdf", pdf("Text.", padding=2**20)).text.strip() == "Text."
    with pytest.raises(UnreadableFileError, match="over the limit of 64 MiB"):
        read("a.pdf", pdf("Text.", padding=2**26))


def test_a_small_file_whose_text_would_be_huge_is_refused():
    with pytest.raises(UnreadableFileError, match="over the limit of 16 MiB"):
        read("a.csv", f"{'a' * 100_000},b\n" + "1,2\n" * 50_000)


PUBLIC = {
    "MEDRPT-2024-PAT-3847_medical_report_scan.pdf": (None, None, "no text layer"),
    "libreoffice-writer-password.pdf": (None, None, "encrypted"),
    "REPAIR-2022-INV-001_multipage.pdf": ("page", 1, "Grand Cherokee"),
    "SPARSE-2024-INV-1234_borderless_table.pdf": ("page", 1, "SKU-8847"),
    "google-doc-document.pdf": ("page", 1, "Readability counts."),
    "habibi.pdf": ("page", 1, "habibi"),
    "multicolumn.pdf": ("page", 1, "adipiscing elit"),
    "pdflatex-outline.pdf": ("page", 2, "1 Foo"),
    "test.docx": ("heading", "Abstract", "open-source framework"),
    "test.pptx": ("heading", "A table to test parsing:", "ColA: 7; ColB: 8"),
    "test.xlsx": ("sheet", "Sheet1", "Alpha: 76; Beta: 89"),
    "test_blog.html": ("heading", "Experiment Setup", "gpt-4"),
    "test_mskanji.csv": ("format", "csv", "名前: 髙橋淳; 年齢: 35"),
}


@needs_data
def test_every_public_document():
    assert {file.name for file in (DATA / "documents").iterdir()} == PUBLIC.keys()
    for name, (key, value, phrase) in PUBLIC.items():
        content = (DATA / "documents" / name).read_bytes()
        if key is None:
            with pytest.raises(UnreadableFileError, match=phrase):
                read(name, content)
        else:
            assert any(found == value and phrase in text for found, text in chunks(name, content, key)), name
