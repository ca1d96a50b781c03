import json
import subprocess
import sys
from datetime import date
from html.parser import HTMLParser

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gateway import ToolResult
from gateway.errors import BadRequestError
from gateway.formatters import OutputFormat, ToolResultFormatter

FORMATTER = ToolResultFormatter()
CITIES = [{"city": "北京", "note": "a|b\nc"}, {"city": "Oslo", "people": 700000}]
ORDER = {"id": 7, "buyer": {"name": "Ann", "tags": ["new", "vip"]}, "lines": [{"sku": "A_1"}], "memo": "one\ntwo"}
STRUCTURE = {"div", "p", "ul", "li", "strong", "br", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}


def show(data, output_format):
    return FORMATTER.format_result(data, output_format).formatted


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_a_formatted_result_has_the_documented_shape():
    reply = msgspec.to_builtins(FORMATTER.format_result(ToolResult(data=42), tool_name="calculator", elapsed_ms=0.2))

    assert reply["metadata"].pop("timestamp") > 1e9
    assert reply == {
        "result": {"success": True, "data": 42, "error": None},
        "formatted": "42",
        "metadata": {"tool_name": "calculator", "cached": False, "format": "json", "elapsed_ms": 0.2}
        | {"prefetched": False, "age_seconds": 0},
    }


def test_metadata_can_be_left_out():
    assert "metadata" not in msgspec.to_builtins(FORMATTER.format_result(42, OutputFormat.TEXT, False))


def test_json_keeps_chinese_and_agrees_with_the_data():
    reply = FORMATTER.format_result({"城市": "北京", "on": date(2026, 1, 2)})

    assert reply.formatted == '{"城市":"北京","on":"2026-01-02"}'
    assert json.loads(reply.formatted) == reply.result.data


def test_records_become_a_table_that_a_bar_or_a_newline_does_not_break():
    assert show(CITIES, "markdown").splitlines() == [
        "| city | note | people |",
        "| --- | --- | --- |",
        r"| 北京 | a\|b<br>c |  |",
        "| Oslo |  | 700000 |",
    ]
    assert show(CITIES, "text").splitlines() == [
        "city  note    people",
        "----  ------  ------",
        r"北京  a|b\nc",
        "Oslo          700000",
    ]
    assert "<td>北京</td>\n<td>a|b<br>\nc</td>" in show(CITIES, "html")


def test_nesting_becomes_an_outline():
    assert show(ORDER, "text") == (
        "id: 7\nbuyer:\n  name: Ann\n  tags:\n    - new\n    - vip\nlines:\n  sku\n  ---\n  A_1\nmemo:\n  one\n  two"
    )
    assert show(ORDER, "markdown").splitlines() == [
        "- **id:** 7",
        "- **buyer:**",
        "  - **name:** Ann",
        "  - **tags:**",
        "    - new",
        "    - vip",
        "- **lines:**",
        "",
        "  | sku |",
        "  | --- |",
        "  | A_1 |",
        "- **memo:**",
        "  ```",
        "  one",
        "  two",
        "  ```",
    ]


def test_records_with_nothing_in_common_make_no_table():
    assert show([{f"key{n}": n} for n in range(9)], "text").splitlines()[:2] == ["- key0: 0", "- key1: 1"]


@pytest.mark.parametrize(("data", "text"), [(None, "null"), ([], "[]"), ({}, "{}"), ("", '""'), (-1.5, "-1.5")])
@pytest.mark.parametrize("output_format", ["json", "markdown", "text"])
def test_an_empty_or_small_result_still_says_something(data, text, output_format):
    assert show(data, output_format).replace("\\", "") == text


def test_a_failure_plainly_reads_as_an_error():
    failure = ToolResult(error="No <such> file")

    assert show(failure, "json") == '{"error":"No <such> file"}'
    assert show(failure, "text") == "Error: No <such> file"
    assert show(failure, "markdown") == r"**Error:** No \<such\> file"
    assert show(failure, "html") == (
        '<div class="tool-result tool-error">\n<p><strong>Error:</strong> No &lt;such&gt; file</p>\n</div>'
    )


@pytest.mark.parametrize("output_format", OutputFormat)
def test_a_failure_keeps_its_partial_output(output_format):
    text = show(ToolResult(success=False, data={"stdout": "half done"}), output_format)

    assert "gave no reason" in text
    assert "half done" in text


@pytest.mark.parametrize("output_format", OutputFormat)
def test_deep_data_loses_nothing(output_format):
    data = "core"
    for _ in range(45):
        data = {"inner": [data, 1]}

    assert "core" in show(data, output_format)


def test_a_very_long_result_is_still_safe_html():
    page = Page(show([{"n": n, "text": "<script>"} for n in range(6000)], "html"))

    assert page.tags == ["div", "pre"]
    assert page.text.count("<script>") == 6000


def test_an_unknown_format_is_refused_with_the_choices():
    with pytest.raises(BadRequestError, match="'xml'; use json, markdown, text, html"):
        show(1, "xml")


def test_only_html_loads_its_libraries():
    code = (
        "import sys, gateway.formatters as f; f.ToolResultFormatter().format_result([{'a': 1}], 'markdown');"
        "print({'jinja2', 'markdown_it'} & sys.modules.keys())"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


PIECES = [*"\\`*_[]<>|~#-+=!&:\n\r\t a北", "    ", "1.", "2)", "---", "```", "<br>", "<script>", "&amp;", "![a](b)"]
hostile = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join).filter(str.strip)


@given(hostile)
def test_text_is_never_markup(text):
    lenient = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    expected = "".join(text.split())
    shapes = [(text, "{}"), ([text, text], "{}{}"), ({text: text}, "{}:{}"), ([1, [{text: text}]], "1{}{}")]

    for data, wording in shapes:
        for page in Page(show(data, "html")), Page(lenient.render(show(data, "markdown"))):
            assert set(page.tags) <= STRUCTURE
            assert "".join(page.text.split()) == wording.format(expected, expected)
