"""Each row of a file is in the table, or in a note."""

import csv
import io
import random

import pytest

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Sales, 2024 Q1\n\nregion,n\nNorth,1\nSouth,2\n", "starts at row 3"),
        ("region,n\n,(kg)\nNorth,1\nSouth,2\n", "Row 2 gives units"),
        ("region,n\nNorth,1\nregion,n\nSouth,2\n", "repeat the header are left out: 1"),
        ("region,n\nNorth,1\nSouth,2\nTotal:,3\n", "Row 4 is the total"),
        ("region,n\nNorth,1\nSouth,2\n\nSource: ledger\n", "Row 5 is a footnote"),
    ],
)
async def test_row_that_is_not_data_is_left_out_with_a_note(analyse, content, note):
    answer = await analyse(content)

    assert answer["rows"] == [{"region": "North", "n": 1}, {"region": "South", "n": 2}]
    assert [note in text for text in answer["notes"]] == [True]


@pytest.mark.parametrize(
    ("content", "rows", "note"),
    [
        ("firm,n\nShell,1\nTotal,5\n", [["Shell", 1], ["Total", 5]], "may be totals are kept: 1, from row 3"),
        ("a,n\nx,1\nSubtotal,1\ny,2\n", [["x", 1], ["Subtotal", 1], ["y", 2]], "may be totals are kept: 1, from row 3"),
        ("a,b,c\nx,1,2\ny,3\n", [["x", 1, 2], ["y", 3, None]], "fewer cells than the header: 1, from row 3"),
        ("x,1\ny,2\n", [["x", 1], ["y", 2]], "pass header_row=1"),
        ("Sales, Q1\na,n\nx,1\ny,2\n", [["a", "n"], ["x", "1"], ["y", "2"]], "pass header_row=2"),
    ],
)
async def test_doubtful_row_is_kept_with_a_note(analyse, content, rows, note):
    answer = await analyse(content)

    assert [[*row.values()] for row in answer["rows"]] == rows
    assert note in answer["notes"][0]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("order,remark\n#1001,\n", [{"order": "#1001", "remark": None}]),
        (",name,city\na,Ann,Oslo\n", [{"column1": "a", "name": "Ann", "city": "Oslo"}]),
        ("region,2023,2024\nNorth,1,2\n", [{"region": "North", "2023": 1, "2024": 2}]),
        ('n,N,"a ""b"")--",\n1,2,3,\n', [{"n": 1, "N_2": 2, 'a "b")--': 3}]),
        ("price\n1,5\n22,75\n", [{"price": 1.5}, {"price": 22.75}]),
        ("a,b\n", []),
    ],
)
async def test_unusual_table_needs_no_note(analyse, content, rows):
    assert await analyse(content) == {"rows": rows}


async def test_header_row_and_delimiter_overrule_what_is_found(analyse):
    answer = await analyse("a:b\nname:2\nx,y:1\n", header_row=2, delimiter=":")

    assert answer["rows"] == [{"name": "x,y", "2": 1}]


@pytest.mark.parametrize("delimiter", ",;\t")
async def test_every_row_that_a_csv_writer_wrote_comes_back(analyse, delimiter):
    pick, file = random.Random(1), io.StringIO()
    rows = [{"id": n, "text": "x" + "".join(pick.choices(",;\t\n\"'\\ é#", k=4)) + "x"} for n in range(5000)]
    writer = csv.DictWriter(file, ["id", "text"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)

    assert await analyse(file.getvalue(), max_chars=10**6, settings={"max_rows": 5000}) == {"rows": rows}
