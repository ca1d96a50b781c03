"""One suite over the three stores."""

import asyncio

import pytest

from gateway import ToolResult
from gateway.cache import ToolCallCache
from gateway.common.redis_link import RedisLink
from gateway.errors import BadRequestError

pytestmark = pytest.mark.anyio

BRIEF = 0.02


@pytest.fixture(params=["memory", "redis_url", "cluster_url"])
def url(request):
    return None if request.param == "memory" else request.getfixturevalue(request.param)


@pytest.fixture
async def cache(url):
    link = url and RedisLink(url)
    yield ToolCallCache(redis=link)
    if link:
        await link.close()


class Work:
    """A call that runs until the test lets it finish."""

    def __init__(self, outcome=None):
        self.outcome = outcome or ToolResult(data={"units": [3]})
        self.runs = 0
        self.started, self.finish, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self):
        self.runs += 1
        self.started.set()
        try:
            await self.finish.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome

    async def asked_by(self, cache, callers, **options):
        tasks = [asyncio.create_task(cache.get_or_run("stock", {}, self, **options)) for _ in range(callers)]
        await self.started.wait()
        return tasks


async def answer():
    return ToolResult(data=42)


async def fill(cache, names, tool="t", **options):
    for name in names:
        await cache.set(tool, {"name": name}, name * 96, **options)  # 100 bytes


async def held(cache, names, tool="t", **options):
    return "".join([name for name in names if await cache.get(tool, {"name": name}, **options)])


@pytest.mark.parametrize("value", [ToolResult(data={"城": [1.0, 2**100]}), ToolResult(), {"a": None}, [1, 2, 3], 0, ""])
async def test_what_was_set_comes_back(cache, value):
    assert await cache.get("t", {}) is None
    await cache.set("t", {}, value)

    assert repr(await cache.get("t", {})) == repr(value)


async def test_the_order_of_arguments_does_not_matter(cache):
    await cache.set("t", {"a": 1, "b": {"x": 1, "y": 2}}, "found")

    assert await cache.get("t", {"b": {"y": 2, "x": 1}, "a": 1}) == "found"


async def test_arguments_that_only_look_alike_are_told_apart(cache):
    values = [1, "1", True, 1.0, [1], None, float("nan"), "\ud800", "\ud801", [1, 2], [2, 1], b"1"]
    for number, value in enumerate(values):
        await cache.set("t", {"a": value}, number)

    assert [await cache.get("t", {"a": value}) for value in values] == list(range(len(values)))


async def test_tools_scopes_and_versions_have_their_own_entries(cache):
    assert await cache.get_or_run("t", {}, answer, scope="ann", version="1") == (ToolResult(data=42), False)
    assert await cache.get_or_run("t", {}, answer, scope="ann", version="1") == (ToolResult(data=42), True)

    for tool, scope, version in [("u", "ann", "1"), ("t", "bob", "1"), ("t", "ann", "2"), ("t", "ann1", "")]:
        assert await cache.get_or_run(tool, {}, answer, scope=scope, version=version) == (ToolResult(data=42), False)


async def test_changing_a_result_does_not_change_the_entry(cache):
    value = {"units": [3]}
    await cache.set("t", {}, value)
    value["units"].clear()
    (await cache.get("t", {}))["units"].clear()

    assert await cache.get("t", {}) == {"units": [3]}


async def test_a_failure_is_never_stored(cache):
    await cache.set("t", {}, ToolResult(error="down"))

    assert await cache.get("t", {}) is None


async def test_an_entry_expires_unless_it_has_a_longer_ttl_of_its_own(cache):
    await cache.set_ttl(BRIEF)
    await fill(cache, "a")
    await fill(cache, "b", ttl=float("inf"))
    await asyncio.sleep(2 * BRIEF)
    await cache.set_ttl(300)

    stats = await cache.get_stats()
    assert (stats["size"], stats["bytes"], stats["evictions"]) == (1, 100, 0)
    assert await held(cache, "ab") == "b"


async def test_a_new_ttl_applies_to_what_is_held(cache):
    await fill(cache, "a")
    await fill(cache, "b", ttl=300)
    await asyncio.sleep(2 * BRIEF)
    await cache.set_ttl(BRIEF)

    assert await held(cache, "ab") == "b"


async def test_the_least_recently_used_entry_is_evicted(cache):
    await cache.set_max_size(3)
    await fill(cache, "abc")
    await held(cache, "a")
    await cache.get_stats()
    await cache.set_ttl(600)
    await fill(cache, "d")

    assert await held(cache, "abcd") == "acd"


async def test_an_expired_entry_makes_room_before_a_live_one(cache):
    await cache.set_max_size(2)
    await fill(cache, "a")
    await fill(cache, "b", ttl=BRIEF)
    await asyncio.sleep(2 * BRIEF)
    await fill(cache, "c")

    assert await held(cache, "abc") == "ac"


async def test_lower_limits_apply_to_what_is_held(cache):
    await fill(cache, "abcde")
    await cache.set_max_size(4)
    assert await held(cache, "abcde") == "bcde"
    await cache.set_max_bytes(200)
    assert await held(cache, "abcde") == "de"
    assert (await cache.get_stats())["evictions"] == 3


async def test_a_result_too_large_to_keep_evicts_only_its_older_self(cache):
    await cache.set_max_bytes(200)
    await fill(cache, "ab")
    await cache.set("t", {"name": "a"}, "x" * 200)

    assert await held(cache, "ab") == "b"


@pytest.mark.parametrize("setter", ["set_ttl", "set_max_size", "set_max_bytes"])
async def test_a_limit_of_zero_keeps_nothing_and_a_bad_one_is_refused(cache, setter):
    await fill(cache, "a")
    await getattr(cache, setter)(0)
    await fill(cache, "b")
    assert await held(cache, "ab") == ""

    for bad in -1, float("nan"), "5", True:
        with pytest.raises(BadRequestError, match=setter.removeprefix("set_")):
            await getattr(cache, setter)(bad)


async def test_clear_drops_one_tool_or_all(cache):
    await fill(cache, "a", tool="file")
    await fill(cache, "a", tool="file_read")

    await cache.clear("file")
    assert (await held(cache, "a", "file"), await held(cache, "a", "file_read")) == ("", "a")
    await cache.clear()
    assert await held(cache, "a", "file_read") == ""
    assert (await cache.get_stats())["bytes"] == 0


async def test_forget_drops_one_scope(cache):
    await fill(cache, "ab", scope="s1")
    await fill(cache, "ab", scope="s10")

    await cache.forget("s1")

    assert (await held(cache, "ab", scope="s1"), await held(cache, "ab", scope="s10")) == ("", "ab")


async def test_statistics_are_kept_overall_and_by_tool(cache):
    await cache.set_max_size(2)
    await fill(cache, "abb")
    await fill(cache, "c", tool="u")
    await held(cache, "abbb")

    none = {"new": 0, "scope": 0, "expired": 0, "evicted": 0, "invalidated": 0}
    unused = {"time_saved_ms": 0, "prefetches": 0, "prefetches_used": 0, "prefetch_saved_ms": 0}
    of_t = {"hits": 3, "misses": 1, "misses_by_reason": none | {"evicted": 1}, "hit_rate": 0.75, "evictions": 1}
    of_u = {"hits": 0, "misses": 0, "misses_by_reason": none, "hit_rate": 0, "evictions": 0}
    one_entry = {"size": 1, "bytes": 100}
    assert await cache.get_stats() == {
        **of_t,
        **unused,
        "size": 2,
        "bytes": 200,
        "ttl": 300,
        "max_size": 2,
        "max_bytes": 67108864,
        "tools": {"t": of_t | one_entry | unused, "u": of_u | one_entry | unused},
    }


async def test_each_hit_saves_the_time_that_the_call_took(cache):
    for _ in range(3):
        await cache.get_or_run("t", {}, lambda: asyncio.sleep(BRIEF, ToolResult()))

    assert (await cache.get_stats())["time_saved_ms"] > 1.5 * BRIEF * 1000


async def test_identical_calls_in_flight_run_once(cache):
    work = Work()
    callers = await work.asked_by(cache, 20)
    work.finish.set()
    results, cached = zip(*await asyncio.gather(*callers), strict=True)

    assert work.runs == 1
    assert results == (work.outcome,) * 20
    assert len({id(result.data["units"]) for result in results}) == 20
    assert cached == (False,) + (True,) * 19
    stats = await cache.get_stats()
    assert (stats["hits"], stats["misses"]) == (19, 1)


async def test_one_caller_leaving_does_not_cancel_the_others(cache):
    work = Work()
    first, second = await work.asked_by(cache, 2)
    first.cancel()
    await asyncio.wait([first])
    work.finish.set()

    assert await second == (work.outcome, True)
    assert work.runs == 1


async def test_the_last_caller_leaving_cancels_the_run(cache):
    work = Work()
    callers = await work.asked_by(cache, 2)
    for caller in callers:
        caller.cancel()
    await asyncio.sleep(0)

    assert await cache.get_or_run("stock", {}, answer) == (ToolResult(data=42), False)
    assert work.cancelled.is_set()


@pytest.mark.parametrize("outcome", [ToolResult(error="down"), ValueError("broken")])
async def test_a_failed_run_reaches_all_its_callers_and_no_later_one(cache, outcome):
    work = Work(outcome)
    callers = await work.asked_by(cache, 2)
    work.finish.set()

    expected = outcome if isinstance(outcome, Exception) else (outcome, False)
    assert await asyncio.gather(*callers, return_exceptions=True) == [expected] * 2
    assert await cache.get_or_run("stock", {}, answer) == (ToolResult(data=42), False)


async def test_a_run_that_outlives_its_scope_stores_nothing(cache):
    work = Work()
    [caller] = await work.asked_by(cache, 1, scope="s1")
    await cache.forget("s1")
    work.finish.set()

    assert await caller == (work.outcome, False)
    assert (await cache.get_stats())["size"] == 0
