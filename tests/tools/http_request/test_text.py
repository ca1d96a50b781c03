import pytest

from gateway.tools.http_request.text import readable


def text_of(body, content_type="text/html", max_chars=10_000):
    body = body.encode() if isinstance(body, str) else body
    return readable(body, content_type, "https://site.test/docs/page", max_chars)


def test_a_page_keeps_its_structure_and_loses_its_machinery():
    page = """<!doctype html><html><head><title>Tea &amp; cake</title><style>p {}</style></head><body><form>
        <a href="/"><img src="logo.png"></a><h1>Menu</h1><!-- draft -->
        <p>See   the <a href="../prices?a=1">price <b>list</b></a>.<script>track()</script>
        <div hidden>not <p>shown</p></div><span style="DISPLAY: none">nor this</span>
        <ul><li>Tea<li><li><a href="javascript:buy()">Cake</a></ul>
        <table><tr><th>Item<th>Note<th>Price<tr><td>Tea<td><td>2</table>
        <pre>if hot:\n    wait()</pre></form></body></html>"""

    assert text_of(page) == (
        "Tea & cake\n\n# Menu\n\nSee the [price list](https://site.test/prices?a=1).\n\n- Tea\n- Cake\n\n"
        "Item | Note | Price\nTea | | 2\n\n```\nif hot:\n    wait()\n```",
        True,
    )


def test_links_follow_the_base_element():
    assert text_of('<base href="/v2/"><a href="x">x</a>')[0] == "[x](https://site.test/v2/x)"


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ("<p>茶".encode(), "text/html"),
        ("<p>茶".encode("gbk"), "text/html; charset=GB2312"),
        ('<meta charset="shift_jis"><p>茶'.encode("shift_jis"), "text/html"),
        ("<p>茶".encode("utf-16"), "text/html"),
        ('<?xml version="1.0" encoding="gbk"?><p>茶</p>'.encode("gbk"), "application/xhtml+xml"),
        ("茶".encode("utf-8-sig"), "text/plain; charset=nonsense"),
        ("茶".encode(), ""),
    ],
)
def test_any_declared_encoding_is_read(body, content_type):
    assert text_of(body, content_type) == ("茶", True)


@pytest.mark.parametrize("body", [" \n", "\ufeff", "<!-- -->", "</p>", "<pre></pre>\0"])
def test_a_page_with_nothing_to_read_is_no_error(body):
    text, whole = text_of(body)

    assert whole
    assert not any(character.isalnum() for character in text)


def test_what_is_not_text_is_only_described():
    assert text_of(b"\x89PNG\0", "image/png") == ("[5 bytes that are not text]", True)


def test_a_page_that_grows_as_text_stops_at_the_cap():
    text, whole = text_of("<a href=x>y</a>" * 50, max_chars=1000)

    assert (len(text), whole) == (1000, False)


def test_a_page_nested_past_all_reason_is_cut_and_says_so():
    assert text_of("<p>start</p>" + "<div>" * 100_000 + "end") == ("start", False)
