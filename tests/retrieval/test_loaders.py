import io

import pytest

from retrieval import DocumentError, load
from retrieval.loaders import load_sources
from tests.retrieval.office_files import saved
from tests.retrieval.samples import docx, pdf, saved_by_libreoffice


def test_html_keeps_its_content_and_loses_its_furniture():
    page = """<html><head><title>Ports</title><style>p {}</style></head><body><nav>Home</nav><script>track()</script>
    <h2>Redis</h2><p>Set max_memory &lt; 2*n.</p><pre>if a:\n    b()</pre>
    <table><tr><td>port</td><td>6379</td></tr></table><footer><a href="/i">Imprint</a></footer></body></html>"""

    [document] = load("ports.HTML", page.encode())

    assert document.title == "Ports"
    assert document.content.strip() == (
        "## Redis\n\nSet max_memory < 2*n.\n\n```\nif a:\n    b()\n```\n\n| port | 6379 |\n| --- | --- |"
    )


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<head><title>T</title><body><ul><li>one<li>two</ul>", "- one\n- two"),
        ("<p>Press <button>Save</button>.</p>", "Press Save."),
        ("<div><button>Can I return it?</button></div><p>Yes.</p>", "Can I return it?\n\nYes."),
        ("<p>Sizes:<select><option>S, $5<option>L, $8</select></p>", "Sizes: S, $5 L, $8"),
        ("<main><p>Satay</p></main><footer>Allergens: peanuts</footer>", "Satay\n\nAllergens: peanuts"),
        ("<header>Closed today</header><p>Menu</p>", "Closed today\n\nMenu"),
        ("<footer><a href='tel:0800'>0800</a></footer>", "[0800](tel:0800)"),
        ("<main><p>Text</p></main><aside>It is hot.</aside>", "Text\n\nIt is hot."),
        ("<aside>It is hot.</aside>", "It is hot."),
        ("<main>Text</main><aside><a href='/p'>Other posts</a></aside>", "Text"),
        ("<p>10<sup>3</sup> of H<sub>2</sub>O on the 1<sup>st</sup></p>", "10³ of H₂O on the 1st"),
        (
            "<table><tr><th>A<th>B<tr><td rowspan=2>x<td>1<tr><td>2<tr><td>y<td>3</table>",
            "| A | B |\n| --- | --- |\n| x | 1 |\n| x | 2 |\n| y | 3 |",
        ),
        ("<table><tr><td>ls | wc</td><td>counts</td></tr></table>", "| ls \\| wc | counts |\n| --- | --- |"),
    ],
)
def test_html_as_people_write_it_loses_no_content(html, text):
    assert load("a.html", html.encode())[0].content.strip() == text


def test_prose_between_two_rules_is_not_front_matter():
    text = "---\nnote: read this\n\nand this\n---\nBody"

    assert load("a.md", text.encode())[0].content == text


@pytest.mark.slow
def test_docx_keeps_its_headings_and_tables():
    [document] = load("a.docx", docx("Leave", "Ask first.", [["kind", "days"], ["annual", "25"]]))

    assert document.content.strip() == "# Leave\n\nAsk first.\n\n| kind | days |\n| --- | --- |\n| annual | 25 |"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("footer", "is_kept"), [("Page 1 of 3", False), ("- 2 -", False), ("0800 123 456", True), ("2024-05-01", True)]
)
def test_a_number_in_a_word_footer_stays_unless_it_is_the_pages(footer, is_kept):
    from docx import Document

    file = Document(io.BytesIO(docx("Leave", "Ask first.", [["kind"], ["annual"]])))
    file.sections[0].footer.paragraphs[0].text = footer

    assert (footer in load("a.docx", saved(file))[0].content) == is_kept


def test_a_pdf_that_only_restricts_editing_is_read_page_by_page():
    [document] = load("a.pdf", pdf("One", "Two", password=""))

    assert document.content.split("\f") == ["One", "Two"]


def test_front_matter_gives_the_title():
    [document] = load("a.md", b'---\r\ntitle: "On call"\r\ndraft: true\r\n---\r\nRing Ops.')

    assert (document.title, document.content) == ("On call", "Ring Ops.")


@pytest.mark.parametrize("name", ["a.txt", "a.html"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_is_read_as_editors_save_it(name, encoding):
    assert load(name, "\ufeffCafé 假期 \ufffd".encode(encoding))[0].content == "Café 假期 \ufffd"


def test_a_page_that_was_saved_again_as_utf8_is_read_so_whatever_it_declares():
    assert load("a.html", '<meta charset="iso-8859-1"><p>Café</p>'.encode())[0].content.strip() == "Café"


def test_html_is_read_in_the_encoding_that_it_declares():
    assert load("a.html", '<meta charset="gbk"><p>带薪假期</p>'.encode("gbk"))[0].content.strip() == "带薪假期"


def test_jsonl_lines_are_documents_under_their_own_ids():
    lines = '{"_id": 7, "title": "T", "text": "a\u2028b"}\r\n\r\n{"content": "c", "other": 1}\r\n'

    found = [(d.doc_id, d.title, d.content) for d in load("a.jsonl", lines.encode())]

    assert found == [("7", "T", "a\u2028b"), ("a.jsonl#3", None, "c")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pdf", lambda: pdf("Secret", password="pw"), "has a password"),
        ("a.pdf", lambda: pdf(""), "it has no text"),
        ("a.pdf", lambda: pdf("Cut short")[:200], "damaged"),
        ("a.docx", lambda: b"not a zip", "damaged"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "has a password"),
        ("a.txt", lambda: b"ELF\x01\x02\x00", "not text"),
        ("a.txt", lambda: "Café 假期".encode("utf-16-le"), "save the file as UTF-8"),
        ("a.txt", lambda: b"", "it is empty"),
        ("a.pdf", lambda: b"", "it is empty"),
        ("a.xlsx", lambda: b"", "it is empty"),
        ("a.md", lambda: "Menu\nCafé".encode("cp1252"), "line 2 is not in the UTF-8 encoding"),
        ("a.html", lambda: "<p>过滤规则如何配置</p>".encode("gbk"), "save the file as UTF-8"),
        ("a.html", lambda: b"<script>render()</script>", "no text"),
        ("a.jsonl", lambda: b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", lambda: b'{"body": "a"}', 'line 1: it needs a "content"'),
        ("a.jsonl", lambda: b'{"id": 1, "text": "a"}\n{"id": 1, "text": "b"}', "line 2: an earlier line"),
        ("a.xlsx", lambda: b"not a zip", "damaged"),
        ("a.pptx", lambda: b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old .ppt format"),
        ("a.odt", lambda: b"PK", "save it as one of .md"),
    ],
)
def test_an_unreadable_file_is_refused_with_its_cause(name, data, cause):
    with pytest.raises(DocumentError, match=cause):
        load(name, data())


PRICES = (
    "Price list\n\n"
    "Item: Kettle, steel; Code: 00420; Price: 24.5; Discount: 15%; From: 2025-03-01; Pair: 49\n\n"
    "Item: Crème jug; Code: 00007; Price: 9; Pair: 18"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prices.csv", PRICES),
        ("prices.xlsx", f"# Prices\n\n{PRICES}"),  # and not its hidden sheet
        (
            "launch.pptx",
            "# Launch plan\n\nSpring range\f"
            "# Dates\n\nCity: Lyon; Month: April\n\nVenue is booked\n\nCatering is open\n\nMention the embargo.",
        ),
        (
            "policy.docx",
            "# Leave\n\nStaff get twenty-five days.\n\n| Grade | Days |\n| --- | --- |\n| Senior | 30 |\n\n"
            "Policy HR-4471 Confidential\n\nOwned by the people team",
        ),
    ],
)
def test_files_saved_by_libreoffice_are_read_whole(name, content):
    assert [document.content for document in load(name, saved_by_libreoffice(name))] == [content]


@pytest.mark.slow
def test_scanned_pages_are_named_and_short_typed_ones_are_not():
    [scanned] = load_sources("a.pdf", saved_by_libreoffice("contract.pdf"))
    [typed] = load_sources("a.pdf", pdf("Cover", "", "End"))

    assert scanned.warning == "text was read by OCR, and may have mistakes (pages 2, 3)"
    assert typed.warning is None


def test_a_files_url_is_taken_only_if_it_is_a_web_address():
    lines = b'{"text": "a", "url": "https://example.com/a"}\n{"text": "b", "url": "/b"}\n{"text": "c", "url": 3}'

    assert [document.url for document in load("a.jsonl", lines)] == ["https://example.com/a", None, None]
    assert load("a.md", b"---\nurl: https://example.com/a\n---\nText.")[0].url == "https://example.com/a"
