"""Headers as reports have them."""

import io

import pytest
import xlsxwriter

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ROWS = "North,1,2,3,4\nSouth,5,6,7,8\n"
BY_YEAR = ["Region", "2023 Q1", "2023 Q2", "2024 Q1", "2024 Q2"]


@pytest.mark.parametrize(
    ("top", "names"),
    [
        (",a,b,c,d\n\n", ["column1", "a", "b", "c", "d"]),
        ("Sales\n\n,2021,2022,2023,2024\n,,,,\n", ["column1", "2021", "2022", "2023", "2024"]),
        (",2023,,2024,\nRegion,Q1,Q2,Q1,Q2\n", BY_YEAR),
        ("Sales,,,,\nRegion,2023,,2024,\n,Q1,Q2,Q1,Q2\n\n", BY_YEAR),
        (",2023,2023,2024,2024\n,Q1,Q2,Q1,Q2\nRegion,,,,\n", BY_YEAR),
        ("Region,Sales,,,Total\n,a,b,c,\n", ["Region", "Sales a", "Sales b", "Sales c", "Total"]),
        ("Sales report,,,,Printed on Monday\nRegion,a,b,c,d\n", ["Region", "a", "b", "c", "d"]),
    ],
)
async def test_each_column_has_its_whole_name(analyse, top, names):
    rows = (await analyse(top + ROWS))["rows"]

    assert rows == [dict(zip(names, row, strict=True)) for row in (["North", 1, 2, 3, 4], ["South", 5, 6, 7, 8])]


async def test_a_sheet_gives_what_the_same_table_does_as_excels_unicode_text(analyse):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:A2", "Région")
        sheet.merge_range("B1:C1", "Share")
        sheet.write_row("B2", ["Plan", "Actual"])
        sheet.write_row("A3", ["North", 0.12, 0.123], book.add_format({"num_format": "0.0%"}))
    text = "Région\tShare\t\r\n\tPlan\tActual\r\nNorth\t12%\t12.3%\r\n".encode("utf-16")
    query = 'FROM data WHERE "Share Actual" = 0.123'

    results = [await analyse(file.getvalue(), "a.xlsx", sql=query), await analyse(text, "a.txt", sql=query)]

    assert [each["rows"] for each in results] == [[{"Région": "North", "Share Plan": 0.12, "Share Actual": 0.123}]] * 2
