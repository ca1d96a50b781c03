"""Trying a tool, in Chromium."""

import pytest

from gateway import tool
from tests.support.browser import button

pytestmark = pytest.mark.slow


@tool
async def customers() -> list:
    """The customers."""
    return [{"name": "Ada", "address": "1 High Street\nLeeds"}, {"name": "Grace", "address": "Unknown"}]


def run(page, expect, **fields):
    expect(page.locator("form[aria-busy]")).to_have_count(0)
    for name, text in fields.items():
        page.locator(f'[data-field="{name}"]').fill(text)
    button(page, "Run").click()


def test_a_file_is_attached_and_its_table_keeps_its_lines(gateway, new_page, expect, tmp_path):
    columns = [f"a_column_with_a_long_name_{number}" for number in range(8)]
    (file := tmp_path / "net sales #1.csv").write_text(f"{','.join(columns)}\n1,2,3,4,5,6,7,8\n")
    page = new_page(f"{gateway.url}/dashboard/tool?name=data_analysis")
    shown = page.locator(".outcome pre").first

    page.get_by_label("Attach a file").set_input_files(file)
    expect(page.locator('[data-field="path"]')).to_have_value(file.name)
    page.get_by_label("markdown").check()
    page.locator('[data-field="sql"]').fill("SELECT * FROM data")
    run(page, expect)

    expect(shown).to_contain_text(columns[-1])
    assert shown.evaluate("block => block.scrollWidth > block.clientWidth"), "it scrolls, and is not wrapped"
    page.get_by_role("radio", name="json").check()
    page.locator('[data-field="sql"]').fill("SELECT nothing, FROM FROM")
    run(page, expect)
    expect(shown).to_contain_text("syntax error")
    assert "\\n" not in shown.inner_text()


def test_an_edited_file_is_attached_again_and_its_chart_and_table_are_shown(gateway, new_page, expect, tmp_path):
    file = tmp_path / "sales.csv"
    page = new_page(f"{gateway.url}/dashboard/tool?name=data_analysis")
    picker = page.get_by_label("Attach a file")

    for units in ("1111", "2222"):
        file.write_text(f"shop,units\nnorth,{units}\n")
        picker.set_input_files(file)
        expect(picker).to_have_value("")  # a browser tells of no change if the same file is still chosen
        run(page, expect, sql="SELECT * FROM data")
        expect(page.locator(".outcome")).to_contain_text(units)
    run(page, expect, chart="{}", save_as="kept.csv")

    page.wait_for_function("() => document.querySelector('.outcome img')?.naturalWidth > 0")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download kept.csv").click()
    assert "north,2222" in download.value.path().read_text()


def test_a_result_with_a_cell_of_several_lines_is_whole_and_in_view(serve, new_page, expect):
    page = new_page(f"{serve(customers).url}/dashboard/tool?name=customers", viewport={"width": 390, "height": 500})

    run(page, expect)

    whole, cell = page.locator(".outcome pre").first, page.locator(".outcome pre").last
    expect(whole).to_contain_text("Grace")
    expect(whole).to_be_in_viewport()
    assert cell.inner_text() == "1 High Street\nLeeds"
