"""One table, saved in many ways."""

import io
import json
from datetime import date

import duckdb
import openpyxl
import pytest
import xlsxwriter

from gateway.toolspec import ToolError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ROWS = [
    {"day": "2024-01-05", "customer": "Müller, Zoë", "zip": "01234", "amount": 1234.5},
    {"day": "2024-02-17", "customer": "Acme", "zip": "90210", "amount": -20.25},
]
CSV = 'day,customer,zip,amount\n2024-01-05,"Müller, Zoë",01234,1234.5\n2024-02-17,Acme,90210,-20.25\n'
GERMAN = "day;customer;zip;amount\n05.01.2024;Müller, Zoë;01234;1.234,50\n17.02.2024;Acme;90210;-20,25\n"
TSV = "day\tcustomer\tzip\tamount\n1/5/2024\tMüller, Zoë\t01234\t1,234.50\n2/17/2024\tAcme\t90210\t(20.25)\n"
CELLS = [[*ROWS[0]], *([date.fromisoformat(row["day"]), *[*row.values()][1:]] for row in ROWS)]
SAVED = {
    "plain.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r").rstrip(),
    "german.csv": GERMAN,
    "declared.csv": "sep=;\n" + GERMAN,
    "american.tsv": TSV,
    "titled.csv": "Sales, first quarter\nExported by:,Ann\n,,,\n" + CSV.replace("\n", "\n\n"),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"count": 2, "items": ROWS}, indent=2),
    "lists.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)),
    "lines.log": "\n".join(map(json.dumps, ROWS)),
}


def workbook(merged=(), **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("path", SAVED)
async def test_text_as_people_save_it_gives_the_same_table(analyse, path):
    assert (await analyse(SAVED[path], path))["rows"] == ROWS


async def test_parquet_gives_the_same_table(analyse, tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    duckdb.execute(f"COPY (FROM '{tmp_path}/a.csv') TO '{tmp_path}/a.parquet'").fetchall()

    assert (await analyse(None, "a.parquet"))["rows"] == ROWS


async def test_workbook_is_read_past_its_cover_and_title_and_names_its_sheets(analyse):
    book = workbook(Cover=[["Annual report"]], Sales=[[], [None, "Sales"], [], *([None, *row] for row in CELLS)])

    answer = await analyse(book, "a.xlsx")

    assert answer["rows"] == ROWS
    assert "'Sales', of ['Cover', 'Sales']" in answer["notes"][0]
    assert "starts at row 4" in answer["notes"][1]
    assert (await analyse(book, "a.xlsx", sheet="Cover", header_row=0))["rows"] == [{"column1": "Annual report"}]
    with pytest.raises(ToolError, match=r"no sheet 'Costs'.*'Sales'"):
        await analyse(book, "a.xlsx", sheet="Costs")


async def test_merged_label_belongs_to_each_row_and_numbers_keep_their_digits(analyse):
    rows = [["region", "id", "rate"], ["North", 1234567890123456, 1.234], [None, 2, 5.678]]

    assert (await analyse(workbook(["A2:A3"], Sales=rows), "a.xlsx"))["rows"] == [
        {"region": "North", "id": 1234567890123456, "rate": 1.234},
        {"region": "North", "id": 2, "rate": 5.678},
    ]


async def test_json_keeps_late_keys_and_nesting_and_reads_nan_as_missing(analyse):
    records = [{"n": 0.5}] * 30_000 + [{"n": float("nan"), "tags": {"a": [1]}}]

    answer = await analyse(json.dumps(records), "a.json", sql="FROM data OFFSET 30000")

    assert answer["rows"] == [{"n": None, "tags": {"a": [1]}}]


async def test_array_of_one_record_is_one_row(analyse):
    records = [{"id": 7, "items": [{"sku": "a"}, {"sku": "b"}]}]

    assert (await analyse(json.dumps(records), "a.json"))["rows"] == records


async def test_quotes_that_enclose_nothing_are_text_in_a_tsv(analyse):
    answer = await analyse('title\tn\n"Heroes\t1\nLow\t2\n', "a.tsv")

    assert [row["title"] for row in answer["rows"]] == ['"Heroes', "Low"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
async def test_text_that_is_not_utf8_names_the_argument_that_reads_it(analyse, encoding):
    with pytest.raises(ToolError, match=r"not UTF-8.*`encoding`"):
        await analyse(CSV.encode(encoding))
    assert (await analyse(CSV.encode(encoding), encoding=encoding))["rows"] == ROWS


async def test_a_bom_never_joins_the_first_columns_name(analyse):
    assert (await analyse(CSV.encode("utf-8-sig"), encoding="UTF8"))["rows"] == ROWS
    with pytest.raises(ToolError, match=r"BOM.*utf-16"):
        await analyse(CSV.encode("utf-16"), encoding="utf-16-le")


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("empty.csv", "\n\n", "is empty"),
        ("empty.json", " ", "is empty"),
        ("quote.csv", 'a,b\nx,1\ny,"open\nz,3\n', "Row 3 has a quote that is not closed"),
        ("wide.csv", "a,b\nx,1\ny,1,234\nz,3\n", "Row 3 has 3 cells, but the table has 2 columns"),
        ("long.csv", "a,b\nx,1\ny," + "y" * 600_000, "Row 3 is longer than 500,000 characters"),
        ("broken.jsonl", '{"a": 1}\n{"a": two}\n{"a": 3}\n', "not valid JSON at line 2, column 7"),
        ("broken.xlsx", b"PK\x03\x04", "cannot be read as a workbook"),
        ("broken.parquet", b"PAR1", "cannot be read"),
    ],
    ids=lambda value: str(value)[:14],
)
async def test_damaged_file_is_refused_with_its_cause(analyse, path, content, cause):
    with pytest.raises(ToolError, match=cause):
        await analyse(content, path)


@pytest.mark.parametrize(("total", "is_doubted"), [("=A2*B2", True), (6, False)])
async def test_a_formula_that_was_never_calculated_does_not_pass_for_a_zero(analyse, tmp_path, total, is_doubted):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["price", "count", "total"])
        sheet.write_row(1, 0, [2, 3, total])

    result = await analyse(None, "a.xlsx")

    assert any("left to be calculated" in note for note in result.get("notes", [])) == is_doubted
