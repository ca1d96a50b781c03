"""The Users page, in Chromium."""

import zipfile

import pytest

from tests.support.browser import button
from tests.support.model import say

ODD = 'a/b ?#%2F <b id="injected">'


@pytest.mark.slow
def test_a_user_is_exported_and_erased(serve, model, new_page, expect):
    gateway = serve()
    model.always(say("Hello"))
    for number, name in enumerate((ODD, "zoe")):
        gateway.chat("Hi", user=name, session=f"s{number}")
    page = new_page(f"{gateway.url}/dashboard/users")
    names = page.locator("tbody .name")
    expect(names).to_have_text([ODD, "zoe"])
    row = page.locator("tbody tr").first

    with page.expect_download() as download:
        row.get_by_role("link", name="Export").click()
    assert "sessions/s0/session.jsonl" in zipfile.ZipFile(download.value.path()).namelist()
    button(row, "Erase").click()
    page.locator("dialog button[value]:not([value=''])").click()

    expect(names).to_have_text(["zoe"])
    assert [each["session_id"] for each in gateway.api("GET", "/api/sessions")["sessions"]] == ["s1"]
