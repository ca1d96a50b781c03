import time

import pytest

from gateway.common.retry_after import retry_after


@pytest.fixture
def in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("form", ["%a, %d %b %Y %H:%M:%S GMT", "%a, %d %b %Y %H:%M:%S -0000", "%a %b %d %H:%M:%S %Y"])
def test_a_date_is_in_utc_even_where_it_names_no_zone(in_tokyo, form):
    date = time.strftime(form, time.gmtime(time.time() + 7200))

    assert retry_after({"retry-after": date}) == pytest.approx(7200, abs=600)
