"""Why a call missed, what a prefetch counts as, and what an ending costs: on each store."""

import asyncio

import pytest

from gateway import ToolResult
from gateway.cache import Read, ToolCallCache
from gateway.common.redis_link import RedisLink
from tests.cache.test_calls import BRIEF, Work, cache, url
from tests.support.work import lines_run

__all__ = ["cache", "url"]

pytestmark = pytest.mark.anyio


async def answer(_):
    return ToolResult(data=42)


async def figures(cache, *names):
    stats = await cache.get_stats()
    return [stats[name] for name in names]


async def test_each_miss_has_its_reason(cache):
    async def reason_for(read):
        [before] = await figures(cache, "misses_by_reason")
        await cache.read(read, answer)
        [after] = await figures(cache, "misses_by_reason")
        return [reason for reason in after if after[reason] > before[reason]]

    assert await reason_for(Read("t", {}, ttl=BRIEF)) == ["new"]
    await asyncio.sleep(2 * BRIEF)
    assert await reason_for(Read("t", {}, tags=["a"])) == ["expired"]
    assert await reason_for(Read("t", {}, scope="bob")) == ["scope"]
    await cache.invalidate("a")
    assert await reason_for(Read("t", {}, tags=["a"])) == ["invalidated"]
    await cache.set_max_size(1)
    assert await reason_for(Read("t", {}, scope="bob")) == ["evicted"]
    assert await reason_for(Read("t", {}, scope="bob")) == []


async def test_a_prefetch_is_made_once_and_used_once(cache):
    ahead = [await cache.read(Read("t", {}, is_ahead=True), answer) for _ in range(2)]
    asked = [await cache.read(Read("t", {}), answer) for _ in range(2)]

    assert [each.cached for each in ahead] == [False, True]
    assert [(each.cached, each.prefetched) for each in asked] == [(True, True)] * 2
    assert await figures(cache, "prefetches", "prefetches_used", "hits", "misses") == [1, 1, 2, 0]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_call_joins_a_prefetch_in_flight_but_not_its_failure(cache, fails):
    work = Work(ToolResult(error="down") if fails else ToolResult(data=42))
    ahead = asyncio.create_task(cache.read(Read("t", {}, is_ahead=True), lambda _: work()))
    await work.started.wait()
    asked = asyncio.create_task(cache.read(Read("t", {}), answer))
    await asyncio.sleep(0)
    work.finish.set()
    await ahead

    assert (await asked)[:3] == (ToolResult(data=42), not fails, not fails)
    await cache.read(Read("t", {}), answer)
    assert await figures(cache, "prefetches", "prefetches_used") == [1, int(not fails)]


async def test_two_writes_hold_a_tag_until_both_have_ended(cache):
    async def is_stored():
        await cache.read(Read("t", {}), answer)
        return (await cache.read(Read("t", {}), answer)).cached

    async with cache.writing(["t"]) as outer:
        outer.may_go_on = False
        async with cache.writing(["t"]) as inner:
            inner.may_go_on = False
        assert not await is_stored()

    assert await is_stored()


async def test_an_entry_does_not_come_back_when_its_ending_is_forgotten(url, monkeypatch):
    for store in "memory", "redis":
        monkeypatch.setattr(f"gateway.cache.{store}.MOST_TAGS", 2)
    link = url and RedisLink(url)
    cache = ToolCallCache(redis=link)
    await cache.read(Read("t", {}, tags=["a"]), answer)

    for tag in "abcd":
        await cache.invalidate(tag)

    assert [(await cache.read(Read("t", {}, tags=["a"]), answer)).cached for _ in range(2)] == [False, True]
    if link:
        await link.close()


@pytest.mark.slow
async def test_an_ending_costs_the_same_however_many_entries_it_ends(own_redis):
    link = RedisLink(own_redis.url)
    in_memory = ToolCallCache()
    in_redis = ToolCallCache(redis=link)
    costs = []
    for entries in 1, 1, 300:
        for number in range(entries):
            for each in in_memory, in_redis:
                await each.read(Read("t", {"number": number}), answer)
        own_redis.client.config_resetstat()
        await in_redis.invalidate("t")
        commands = own_redis.client.info("commandstats")
        looked_at = sum(each["calls"] for name, each in commands.items() if "expire" not in name)
        costs.append((looked_at, lines_run(lambda: next(in_memory.invalidate("t").__await__(), None))))
    await link.close()

    assert costs[1] == costs[2]
