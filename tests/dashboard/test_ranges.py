"""Traffic over any range that the ledger holds."""

import time
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from gateway.records.ledger.database import Statement
from tests.dashboard.pages import Page
from tests.ledger.conftest import postgres, postgres_url, start
from tests.support.browser import button
from tests.support.model import fail, say

__all__ = ["postgres", "postgres_url", "start"]

pytestmark = pytest.mark.slow

DAY = 86400


@pytest.fixture
def then():
    """Ten minutes into a half hour, ten days ago."""
    return time.time() // 1800 * 1800 - 10 * DAY + 600


@pytest.fixture
def gateway(start, model, then):
    """It has had two requests now, of which one failed, and the same two at five earlier times."""
    gateway = start()
    model.will(say("Hi"), fail(500))
    ids = [gateway.post_chat(model=name).headers["x-request-id"] for name in ("good", "bad")]
    ledger = gateway.kit.ledger

    async def repeat():
        for record in [await ledger.request(each) for each in ids]:
            for later in (-60, 60, 2 * DAY, 5 * DAY - 60, 5 * DAY + 60):
                ledger.writer.add_request(replace(record, created_at=datetime.fromtimestamp(then + later, UTC)))
        await ledger.writer.save()
        await ledger.prune()

    gateway.run(repeat())
    return gateway


def test_a_range_counts_exactly_its_own_requests_with_or_without_slots(gateway, then):
    def counted(**query):
        page = Page(gateway, "/traffic", **query)
        assert sum(page.readings(r"Errors (\d+)")) == int(page.stats["Errors"])
        assert len(page.follow(".stat .errors").texts("tbody tr")) == int(page.stats["Errors"])
        return page.stats["Requests"], page.stats["Errors"], page.texts("#upstream-main td")[1]

    for _ in range(2):
        assert counted(since=then, until=then + 5 * DAY) == ("6", "3", "6")
        assert counted(since=then - 90, until=then) == ("2", "1", "2")
        assert counted(until=then + 90) == ("4", "2", "4")
        assert counted(period="7d") == ("6", "3", "6")
        assert counted(period="30d", by="model", name="bad") == ("6", "6", "6")
        older = Statement("DELETE FROM slots WHERE step = 1800 AND slot < ?", [int(time.time() - DAY) // 1800])
        gateway.run(gateway.kit.ledger.database.write([older]))

    assert "last 30 days" in Page(gateway, "/traffic", status=400, until="2001-01-01").texts(".empty h2")[0]
    assert "begin before" in Page(gateway, "/traffic", status=400, since=then, until=then - 1).texts(".empty h2")[0]


@pytest.mark.parametrize("start", ["sqlite"], indirect=True)
def test_a_range_is_chosen_and_stays_while_the_page_is_narrowed(gateway, then, new_page, expect):
    page = new_page(f"{gateway.url}/dashboard/traffic", extra_http_headers={"authorization": f"Bearer {gateway.key}"})

    button(page, "Other range").click()
    for label, moment in (("Since", then), ("Until", then + DAY)):
        page.get_by_label(label).fill(datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M"))
    button(page, "Show").click()
    page.wait_for_url("**until=*")
    page.get_by_role("link", name="good").click()

    expect(page.locator(".heading")).to_contain_text("Only the model good")
    expect(page.locator(".stat dd").first).to_have_text("1")
    assert "until=" in page.url
