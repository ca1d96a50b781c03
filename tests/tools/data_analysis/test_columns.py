"""A column has a type only if every value fits it."""

import pytest

from gateway.toolspec import ToolError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def read(analyse):
    """The values that come back for each column of cells, and the notes."""

    async def read(*columns, name="c", delimiter="|", **arguments):
        lines = [[f"{name}{n}" for n in range(len(columns))], *zip(*columns, strict=True)]
        answer = await analyse("\n".join(map(delimiter.join, lines)), delimiter=delimiter, header_row=1, **arguments)
        values = zip(*(row.values() for row in answer["rows"]), strict=True)
        return [*values], " ".join(answer.get("notes", []))

    return read


async def test_numbers_in_their_usual_spellings(read):
    spellings = [
        ("1234.5", "-2"),
        ("1,234.50", "(2)"),
        ("1.234,5", "2-"),
        ("1\u202f234,5", "−2"),
        ("1'234.5", "-2.0"),
        ("$1,234.50", "-$2.00"),
        ("1.234,50 €", "-2,00 €"),
        ("123450%", "-200%"),
        ("1234.5 kg", "-2 kg"),
        ("1.2345E+03", "-2"),
    ]

    values, notes = await read(*spellings)

    assert values == [(1234.5, -2)] * len(spellings)
    assert all(f"without its {unit!r}" in notes for unit in ("$", "€", "kg"))
    assert "12% is 0.12" in notes


async def test_what_only_looks_like_a_number_stays_as_typed(read):
    columns = [
        ("10001", "01234"),
        ("+4915112345678", "+4915187654321"),
        ("12345678901234567890", "1"),
        ("192.168.100.200", "172.116.254.100"),
        ("1.2.10", "1.3.11"),
        ("$5", "€6"),
        ("12%", "0.5"),
        ("NA", "ZA"),
    ]

    assert (await read(*columns))[0] == columns


async def test_spaced_digits_are_phone_numbers_where_the_name_says_so_and_are_noted_elsewhere(read):
    cells = ("612 345 678", "699111222")

    assert await read(cells, name="Phone ") == ([cells], "")
    assert (await read(("1 200", "35 000"), name="mobile"))[0] == [(1200, 35_000)]
    values, notes = await read(cells, name="hotel")
    assert (values, "If it is a phone number" in notes) == ([(612_345_678, 699_111_222)], True)


async def test_the_dash_of_the_accounting_format_is_zero(read):
    values, _ = await read((" $-   ", " $1,200.50 ", " $(3.00)"), ("1.200,50 €", "-   €", "-3,00 €"))

    assert values == [(0, 1200.5, -3), (1200.5, 0, -3)]


async def test_the_model_is_warned_that_a_cast_would_lose_grouped_numbers(read):
    assert "first replace any units, thousands separators" in (await read(("1,200.50", "15", "pending")))[1]


async def test_dates_in_their_usual_spellings(read):
    spellings = [
        ("2024-09-03", "2024/2/17"),
        ("03/09/2024", "17/02/2024"),
        ("9/3/24", "2/17/24"),
        ("3.9.2024", "17.02.2024"),
        ("03-SEP-24", "17 February 2024"),
        ("Sep 3, 2024", "Saturday, February 17, 2024"),
        ("3rd Sept 2024", "February 17th, 2024"),
        ("2024年9月3日", "2024年02月17日"),
        ("20240903", "20240217"),
    ]

    assert await read(*spellings, name="date") == ([("2024-09-03", "2024-02-17")] * len(spellings), "")


async def test_times_with_a_zone_are_changed_to_utc(read):
    values, notes = await read(("2024-01-13T17:04:00+02:00", "2024-01-02T00:00Z"), ("1/13/2024 3:04 PM", "1/2/2024"))

    assert values == [("2024-01-13 15:04:00", "2024-01-02 00:00:00")] * 2
    assert notes == "Times in column 'c0' are changed to UTC."


async def test_spreadsheet_count_of_days_gets_a_note_whose_query_works(read):
    values, notes = await read(("45296",), name="date")

    assert values == [(45296,)]
    sql = f"SELECT {notes.partition('query ')[2].rstrip('.')} FROM data"
    assert (await read(("45296",), name="date", sql=sql))[0] == [("2024-01-05",)]


async def test_ambiguous_date_names_the_cell_and_the_argument_that_settles_it(read):
    days = ("01/01/2024", "01/02/2024")

    with pytest.raises(ToolError, match=r"'01/02/2024' in row 3.*ambiguous date.*date_order='DMY'"):
        await read(days)
    assert (await read(days, date_order="DMY"))[0] == [("2024-01-01", "2024-02-01")]
    assert (await read(days, date_order="MDY"))[0] == [("2024-01-01", "2024-01-02")]


async def test_ambiguous_number_names_the_cell_and_the_argument_that_settles_it(read):
    with pytest.raises(ToolError, match=r"'1\.234' in row 2.*ambiguous.*decimal=','"):
        await read(("1.234",), delimiter=";")
    assert (await read(("1.234",), delimiter=";", decimal=","))[0] == [(1234,)]
    assert (await read(("1.234",), delimiter=";", decimal="."))[0] == [(1.234,)]


async def test_another_column_settles_a_doubt(read):
    values, notes = await read(("1.234",), ("0,5",), ("01/02/2024",), ("02/17/2024",), delimiter=";")

    assert values == [(1234,), (0.5,), ("2024-01-02",), ("2024-02-17",)]
    assert "read as MDY" in notes


async def test_words_for_missing_are_null_among_numbers_and_counted(read):
    values, notes = await read(("n/a", "1", "#DIV/0!"), ("TRUE", "false", ""))

    assert values == [(None, 1, None), (True, False, None)]
    assert "#DIV/0!, n/a is read as missing (2 of the rows)" in notes


async def test_one_odd_cell_far_down_keeps_its_column_as_text_and_is_named(read):
    numbers, days = ["1"] * 30_000 + ["about 2"], ["2024-01-05"] * 30_000 + ["2024-02-30"]

    values, notes = await read(numbers, days, sql="FROM data OFFSET 29999")

    assert values == [("1", "about 2"), ("2024-01-05", "2024-02-30")]
    assert "'about 2' in row 30002" in notes
    assert "'2024-02-30' in row 30002" in notes
