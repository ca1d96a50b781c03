import time
import tracemalloc

import pytest

from gateway.config import KeySettings
from gateway.errors import RateLimitError
from gateway.identity.meter import Meter
from gateway.store import MemoryStore

pytestmark = pytest.mark.anyio


def key(name):
    return KeySettings(name=name, key="a-secret-for-tests", requests_per_minute=1)


async def test_accounts_that_have_gone_quiet_take_no_memory_and_the_others_keep_their_count(monkeypatch):
    meter = Meter(MemoryStore(), None)
    quiet = [key(f"quiet-{number}") for number in range(1000)]
    true_time = time.monotonic
    tracemalloc.start()
    try:
        for each in quiet:
            await meter.count_request(each)
        in_use, _ = tracemalloc.get_traced_memory()
        monkeypatch.setattr(time, "monotonic", lambda: true_time() + 61)
        await meter.count_request(key("busy"))
        await meter.flush()
        at_rest, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert at_rest < in_use / 4
    with pytest.raises(RateLimitError):
        await meter.count_request(key("busy"))
