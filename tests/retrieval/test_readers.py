"""Office files and PDFs are read as people read them."""

import io

import psutil
import pytest

from retrieval import DocumentError, KnowledgeError, load
from retrieval.loaders import load_sources
from tests.retrieval import office_files as files
from tests.retrieval.office_files import check_box, filled, picture, run, saved, slide, word, workbook
from tests.retrieval.samples import pdf

pytestmark = pytest.mark.slow


def read(name, data):
    [source] = load_sources(name, data)
    return source.document.content, source.warning


def shift(text, where):
    return run(text, f'<w:vertAlign w:val="{where}script"/>')


OLD_CHECK_BOX = (
    '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>'
    '</w:ffData></w:fldChar></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'
)
SQUARE = "<m:oMath><m:sSup><m:e><m:r><m:t>x</m:t></m:r></m:e><m:sup><m:r><m:t>2</m:t></m:r></m:sup></m:sSup></m:oMath>"
NUMBERED_HEADING = (
    '<w:pPr><w:pStyle w:val="Heading1"/><w:numPr><w:ilvl w:val="0"/><w:numId w:val="5"/></w:numPr></w:pPr>'
)


@pytest.mark.parametrize(
    ("paragraph", "text"),
    [
        (run("10") + shift("3", "super") + run(" of H") + shift("2", "sub") + run("O"), "10³ of H₂O"),
        (run("un") + run("believ", "<w:b/>") + run("able ") + run("old", "<w:strike/>"), "unbelievable ~~old~~"),
        (check_box(True) + run(" Yes ") + check_box(False) + run(" No"), "[x] Yes [ ] No"),
        (OLD_CHECK_BOX + run(" Agreed"), "[x] Agreed"),
        (run("So ") + SQUARE + run(" holds."), "So $x^{2}$ holds."),
        (
            f"<w:del><w:r><w:delText>ten</w:delText></w:r></w:del><w:ins>{run('five')}</w:ins>" + run(" days"),
            "five days",
        ),
        (NUMBERED_HEADING + run("Scope"), "# 1 Scope"),
    ],
)
def test_a_word_paragraph_is_as_printed(paragraph, text):
    assert read("a.docx", saved(word(paragraph))) == (text, None)


def test_a_word_list_resumes_its_numbers():
    file = word()
    for text, style in [("a", "List Number"), ("b", "List Number"), ("aside", "Normal"), ("c", "List Number")]:
        file.add_paragraph(text, style)

    assert read("a.docx", saved(file))[0] == "1. a\n2. b\n\naside\n\n3. c"


def test_merged_cells_of_a_word_table_keep_their_columns_and_labels():
    file = word()
    rows = [["Item", "Price", ""], ["", "Net", "Gross"], ["Kettle", "20", "24"], ["", "10", "12"]]
    table = filled(file.add_table(4, 3), rows)
    for first, last in [((0, 0), (1, 0)), ((0, 1), (0, 2)), ((2, 0), (3, 0))]:
        table.cell(*first).merge(table.cell(*last))

    assert read("a.docx", saved(file))[0].splitlines() == [
        "| Item | Price Net | Price Gross |",
        "| --- | --- | --- |",
        "| Kettle | 20 | 24 |",
        "| Kettle | 10 | 12 |",
    ]


@pytest.mark.parametrize(
    ("rows", "merged", "lines"),
    [
        (
            [["Report"], ["Region", 2024], ["", "Q1", "Q2"], ["North", 1, 2], ["", 3, 4]],
            ["A1:C1", "A2:A3", "B2:C2", "A4:A5"],
            ["Report", "Region: North; 2024 Q1: 1; 2024 Q2: 2", "Region: North; 2024 Q1: 3; 2024 Q2: 4"],
        ),
        (
            [["", "Plan", "", "Fact"], ["City", "Q1", "Q2", "Q1", "Q2"], ["Oslo", 1, 2, 3, 4]],
            [],
            ["City: Oslo; Plan Q1: 1; Plan Q2: 2; Fact Q1: 3; Fact Q2: 4"],
        ),
        (
            [["Shop", "", "Stock"], ["City", "Kind", "New", "Used"], ["Oslo", "Mall", 1, 2]],
            [],
            ["Shop City: Oslo; Shop Kind: Mall; Stock New: 1; Stock Used: 2"],
        ),
        ([["Author", "Ann"], ["A", "B", "C", "D"], [1, 2, 3, 4]], [], ["Author; Ann", "A: 1; B: 2; C: 3; D: 4"]),
        (
            [["Name", "", "Team"], ["Ann", "Lee", "Ops"], ["Bob", "Ray", "Law"]],
            ["A1:B1"],
            ["Name: Ann; Name: Lee; Team: Ops", "Name: Bob; Name: Ray; Team: Law"],
        ),
        ([["Item", "Weight"], ["", "kg"], ["Jug", 2]], [], ["Item: Jug; Weight kg: 2"]),
        (
            [["Item", "Price", "", "Name", "Desk"], ["Jug", 9, "", "Ann", 4]],
            [],
            ["Item: Jug; Price: 9", "Name: Ann; Desk: 4"],
        ),
        ([["Item", "Kind", "", "Q1", "Q2"], ["Jug", "Pot", "", 1, 2]], [], ["Item: Jug; Kind: Pot; Q1: 1; Q2: 2"]),
        (
            [["Item", "Price"], ["Jug", 9], [], ["Cup", 3], ["Pot", 4], [], ["Staff"], ["Name", "Desk"], ["Ann", 4]],
            [],
            ["Item: Jug; Price: 9", "Item: Cup; Price: 3", "Item: Pot; Price: 4", "Staff", "Name: Ann; Desk: 4"],
        ),
        (
            [["Name", "Team"], ["Ann", "Ops"], [], ["Bob", "Ops"], ["Cy", "Law"]],
            [],
            ["Name: Ann; Team: Ops", "Name: Bob; Team: Ops", "Name: Cy; Team: Law"],
        ),
        (
            [["Name", "Team", "Note"], ["Ann", "Ann", ""], ["Bob", "Law", "New"]],
            [],
            ["Name: Ann; Team: Ann", "Name: Bob; Team: Law; Note: New"],
        ),
    ],
)
def test_each_value_of_a_sheet_is_under_its_full_label(rows, merged, lines):
    assert read("a.xlsx", workbook(rows, merged))[0].split("\n\n") == ["# Sales", *lines]


def test_a_workbook_with_macros_gives_its_text_boxes_and_names_its_hidden_sheet():
    def finish(book, sheet):
        sheet.write("B2", 9, book.add_format({"num_format": "[$€-407]0.00"}))
        sheet.insert_textbox("D5", "Prices exclude VAT")
        book.add_worksheet("Costs").hide()

    assert read("a.xlsm", workbook([["Item", "Price"], ["Jug"]], finish=finish)) == (
        "# Sales\n\nItem: Jug; Price: €9\n\nPrices exclude VAT",
        "the hidden sheet 'Costs' was left out",
    )


def test_a_formula_that_was_never_calculated_is_named():
    from openpyxl import Workbook

    book = Workbook()
    book.active.append(["Total", "=1+1"])

    assert read("a.xlsx", saved(book))[1].startswith("formulas with no saved value were left out")


def test_tsv_is_cut_at_its_tabs_alone():
    assert read("a.tsv", b"Size, w, h\tPrice\n1, 2, 3\t9\n")[0] == "Size, w, h: 1, 2, 3; Price: 9"


def test_a_slide_gives_the_values_of_its_chart_and_the_text_of_its_smart_art():
    from pptx.chart.data import CategoryChartData
    from pptx.enum.chart import XL_CHART_TYPE

    deck, page = slide("Sales")
    values = CategoryChartData()
    values.categories = ["Q1", "Q2"]
    values.add_series("Jugs", [10, 20])
    page.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 1_000_000, 500_000, 500_000, values)
    files.add_smart_art(page, "Plan", "Build")

    assert read("a.pptx", saved(deck)) == ("# Sales\n\nQ1; Jugs: 10\n\nQ2; Jugs: 20\n\nPlan\n\nBuild", None)


def test_a_slide_is_read_though_a_frame_is_empty_or_has_no_position():
    deck, page = slide("Sales")
    frame = page.shapes.add_table(2, 2, 0, 0, 100, 100)
    filled(frame.table, [["Item", "Price"], ["Jug", "9"]])
    frame.element.remove(frame.element.xfrm)
    frame.element.addnext(frame.element.makeelement(frame.element.tag))

    assert read("a.pptx", saved(deck))[0] == "# Sales\n\nItem: Jug; Price: 9"


def test_smart_art_in_a_word_file_gives_its_text():
    file = word(run("Steps"))
    files.add_smart_art_to_word(file, "Plan", "Build")

    assert read("a.docx", saved(file)) == ("Steps\n\nPlan\n\nBuild", None)


def test_a_slide_that_is_one_picture_is_read_by_ocr_and_an_embedded_object_is_named():
    deck, page = slide()
    page.shapes.add_picture(picture("Doors open at nine"), 0, 0)
    page.shapes.add_ole_object(io.BytesIO(b"data"), "Some.Program", 0, 0, 10, 10)

    text, warning = read("a.pptx", saved(deck))

    assert text == "# Slide 1\n\n[Read by OCR]\nDoors open at nine"
    assert "an embedded object was left out (slide 1)" in warning
    assert "text was read by OCR, and may have mistakes (slide 1)" in warning


def test_a_filled_form_gives_its_values():
    assert read("a.pdf", files.form())[0].endswith("Name: Ada Lovelace\n[x] Insured\n[ ] Smoker")


def test_a_word_that_is_broken_over_two_lines_is_joined():
    text, _ = read("a.pdf", pdf("A well-known reim-\nbursement is well-\nknown since COVID-\n19."))

    assert text == "A well-known reimbursement is well-known since COVID-19."


@pytest.mark.parametrize("angle", [0, 90])
@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("10<sup>3</sup> units, 10<sup>-6</sup> m<sup>2</sup>, 10<sup>3</sup>/ml", "10³ units, 10⁻⁶ m², 10³/ml"),
        ("H<sub>2</sub>O and SO<sub>4</sub><sup>2-</sup> ions", "H₂O and SO₄²⁻ ions"),
        ("On the 1<sup>st</sup>, x<sup>a + b</sup>=2<sup>10</sup>", "On the 1st, x^(a + b)=2¹⁰"),
        ('Room 10<font size="8">3</font>', "Room 103"),
    ],
)
def test_a_pdf_keeps_its_superscripts_and_subscripts(html, text, angle):
    from fpdf import FPDF

    file = FPDF()
    file.set_font("helvetica")
    file.add_page()
    with file.rotation(angle, 100, 100):
        file.write_html(html)

    assert read("a.pdf", bytes(file.output())) == (text, None)


def test_the_lines_beside_a_large_initial_are_not_its_superscript():
    from fpdf import FPDF

    file = FPDF()
    file.add_page()
    file.set_font("helvetica", size=24)
    file.text(10, 20, "A")
    file.set_font("helvetica", size=12)
    file.text(16, 17, "ll orders are sent within two working days.")

    assert "^" not in read("a.pdf", bytes(file.output()))[0]


def scan(typed=""):
    from fpdf import FPDF

    file = FPDF()
    file.set_font("helvetica")
    file.add_page()
    file.multi_cell(0, text=typed)
    file.image(picture("Notice is three months.", "Rent is 950 a month."), x=20, w=150)
    return bytes(file.output())


@pytest.mark.parametrize("typed", ["", "This page has a typed paragraph, and below it a scanned one."])
def test_a_scan_is_read_by_ocr_and_marked(typed):
    assert read("a.pdf", scan(typed)) == (
        f"{typed}\n\n[Read by OCR]\nNotice is three months.\nRent is 950 a month.".strip(),
        "text was read by OCR, and may have mistakes (page 1)",
    )


def test_the_pages_for_which_ocr_had_no_time_are_named(monkeypatch):
    monkeypatch.setattr("retrieval.workers.OCR_SECONDS", 0)

    with pytest.raises(DocumentError, match=r"the time for OCR ran out.*\(page 1\)"):
        load("a.pdf", scan())


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("workers.MAX_SECONDS", 0.01, "takes more than 0.01 s"),
        ("workers.MAX_MEMORY_BYTES", 150_000_000, "memory"),
        ("loaders.MAX_FILE_BYTES", 1_000_000, "larger than 1 MB"),
    ],
)
def test_a_file_past_a_limit_is_refused_and_the_next_is_read(monkeypatch, limit, value, cause):
    with monkeypatch.context() as lowered:
        lowered.setattr(f"retrieval.{limit}", value)
        with pytest.raises(DocumentError, match=cause):
            load("a.csv", b"ab,cd\n" * 3_000_000)

    assert read("a.csv", b"Item,Price\nJug,9")[0] == "Item: Jug; Price: 9"


def workers():
    return {child.pid for child in psutil.Process().children() if "retrieval.workers" in " ".join(child.cmdline())}


def test_one_worker_reads_file_after_file_and_is_stopped_with_its_caller():
    def closed():
        raise KnowledgeError("closed")

    load("a.csv", b"a,b")
    started = workers()
    load("b.html", b"<p>b")
    assert workers() == started

    with pytest.raises(KnowledgeError, match="closed"):
        load_sources("c.csv", b"ab,cd\n" * 3_000_000, check=closed)
    assert workers() < started
