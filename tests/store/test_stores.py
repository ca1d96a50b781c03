"""One suite for every store: memory, SQLite, Redis and Redis Cluster."""

import asyncio
import os
import random
import time
import tracemalloc

import pytest

from gateway.store import Change, MemoryStore, Record
from gateway.store.base import PIECE_BYTES

pytestmark = pytest.mark.anyio


async def names(store, owner, prefix=""):
    return [record.name async for record in store.records(owner, prefix)]


async def test_records_come_back_as_they_were_put(store):
    later = time.time() + 60
    for owner in ("a", "", "{b}", "}", "%7D", "会话\0"):
        change = Change(owner).put("empty", b"").put("job:é\0", owner.encode() + b"\xff\0", due=1.5, expires=later)
        assert await store.commit(change)

    for owner in ("a", "", "{b}", "}", "%7D", "会话\0"):
        value = owner.encode() + b"\xff\0"
        assert await store.get(owner, "job:é\0", "missing", "empty", "empty") == [value, None, b"", b""]
        assert await store.scan(owner, "job:") == [Record(owner, "job:é\0", value, 1.5, later)]
    assert (await store.get("a"), await store.commit()) == ([], True)


async def test_a_store_in_memory_holds_nothing_of_what_was_deleted():
    store = MemoryStore()
    names = [f"user {number}" for number in range(1000)]
    tracemalloc.start()
    try:
        for name in names:
            await store.commit(Change("users").put(name, b""))
            await store.commit(Change("users").delete(name))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert held < 20_000


async def test_a_scan_is_in_the_order_of_utf_8(store):
    ordered = ["a", "a:", "a:\0", "a:\x01", "a:z", "a:\uffff", "a:😀", "a:\U0010ffff!", "a;", "b"]
    change = Change("o")
    for name in reversed(ordered):
        change.put(name, b"")
    await store.commit(change, Change("other").put("a:m", b""))

    async def scanned(*arguments):
        return [record.name for record in await store.scan("o", *arguments)]

    assert await scanned("") == ordered
    assert await scanned("a:") == await scanned("a:", "a") == ordered[1:8]
    assert await scanned("a:", "a:", 2) == ordered[2:4]
    assert await scanned("a:", "b") == await scanned("c") == []


async def test_a_change_drops_then_deletes_then_puts(store):
    await store.commit(Change("o").put("a", b"1").put("job:b", b"1", due=1), Change("other").put("a", b"1"))

    await store.commit(Change("o").put("a", b"2").put("c", b"1").put("c", b"2").delete("a").drop_all())

    assert await store.get("o", "a", "job:b", "c") == [b"2", None, b"2"]
    assert (await store.due("job", 2), await names(store, "other")) == ([], ["a"])


async def test_a_commit_stops_at_the_first_expectation_that_is_not_met(store):
    await store.commit(Change("o").put("held", b"1").put("empty", b""))

    for name, value in (("held", b"2"), ("held", None), ("empty", None), ("missing", b"")):
        refused = Change("o").expect(name, value).drop_all().put("job:1", b"", due=1)
        assert not await store.commit(refused, Change("after").put("a", b""))

    assert await names(store, "o") == ["empty", "held"]
    assert (await names(store, "after"), await store.due("job", 2)) == ([], [])
    assert await store.commit(Change("o").put("new", b"1"), Change("o").expect("new", b"1").expect("missing", None))


async def test_of_writers_that_expect_the_same_only_one_writes(store):
    claims = [Change("o").expect("claim", None).put("claim", b"%d" % number) for number in range(20)]

    outcomes = await asyncio.gather(*map(store.commit, claims))

    assert (outcomes.count(True), await store.value("o", "claim")) == (1, b"%d" % outcomes.index(True))


async def test_records_are_due_by_kind_and_the_earliest_first(store):
    await store.commit(
        Change("a").put("job:3", b"c", due=30).put("job:moved", b"", due=5).put("job:never", b"", due=5),
        Change("b").put("job:1", b"a", due=0).put("job", b"b", due=20).put("jobs:1", b"", due=1),
        Change("c").put("job:deleted", b"", due=1),
    )
    await store.commit(
        Change("a").put("job:moved", b"", due=31).put("job:never", b""), Change("c").delete("job:deleted")
    )

    expected = [Record("b", "job:1", b"a", 0), Record("b", "job", b"b", 20), Record("a", "job:3", b"c", 30)]
    assert await store.due("job", 30) == expected
    assert await store.due("job", 30, limit=2) == expected[:2]


async def test_a_record_that_is_put_again_for_the_same_time_is_due_once(store):
    for change in (Change("o"), Change("o").delete("job:1"), Change("o").drop_all()):
        await store.commit(change.put("job:1", b"", due=1))

    assert [len(await store.due("job", 1)) for _ in range(2)] == [1, 1]


async def test_an_expired_record_is_as_if_deleted(store):
    change = Change("o").put("job:kept", b"1", due=2, expires=time.time() + 60)
    for number in range(5):
        change.put(f"job:{number}", b"1", due=1, expires=time.time() - 5)
    await store.commit(change)

    assert await store.get("o", "job:0", "job:kept") == [None, b"1"]
    assert [record.name for record in await store.scan("o", "", limit=1)] == ["job:kept"]
    assert [record.name for record in await store.due("job", 2, limit=1)] == ["job:kept"]
    assert await store.commit(Change("o").expect("job:0", None).put("job:0", b"2"))
    await store.sweep()
    assert await names(store, "o") == ["job:0", "job:kept"]


async def test_a_clock_that_is_fast_for_one_sweep_destroys_nothing(store, monkeypatch):
    await store.commit(Change("o").put("a", b"1", expires=time.time() + 60))
    true_time = time.time

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + 3600)
        await store.sweep()
    await store.sweep()

    assert await store.value("o", "a") == b"1"


async def test_the_clock_keeps_up_with_a_machine_that_has_slept(store, monkeypatch):
    true_time = time.time
    true_clock = time.clock_gettime
    in_an_hour = true_time() + 3600

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + 3600)
        patch.setattr(time, "clock_gettime", lambda which: true_clock(which) + 3600)
        assert store.clock.now() >= in_an_hour - 1


@pytest.mark.parametrize("size", [64 * 1024 + 1, 300_000, PIECE_BYTES, 3 * PIECE_BYTES + 1])
async def test_a_large_value_is_a_value_like_any_other(store, size):
    first, second = os.urandom(size), os.urandom(size)
    await store.commit(Change("o").put("job:1", first, due=1).put("small", b"1"))
    assert not await store.commit(Change("o").expect("job:1", b"").put("job:1", second))
    assert await store.get("o", "job:1", "small") == [first, b"1"]

    assert await store.commit(Change("o").expect("job:1", first).put("job:1", second, due=2))
    await store.commit(Change("o").put("job:1", second, due=3))

    assert await store.due("job", 3) == [Record("o", "job:1", second, 3)]
    assert [record.value async for record in store.records("o", "")] == [second, b"1"]


@pytest.mark.parametrize("place", ["sqlite", "redis", "cluster"], indirect=True)  # a store in memory copies nothing
@pytest.mark.parametrize("size", [50_000, 400_000])
async def test_a_scan_of_large_records_stops_early(store, size):
    change = Change("o")
    for number in range(2 * PIECE_BYTES // size):
        change.put(f"{number:03}", bytes(size))
    await store.commit(change)

    assert 0 < sum(len(record.value) for record in await store.scan("o", "")) < PIECE_BYTES + size
    assert len(await names(store, "o")) == len(change.records)


async def test_nobody_sees_half_of_a_large_change(store):
    def change(mark):
        made = Change("o").drop_all().put("first", mark).put("large", mark * 2 * PIECE_BYTES)
        for number in range(3000):
            made.put(f"job:{number}", mark, due=1 if number % 100 == 0 else None)
        return made.put("last", mark)

    await store.commit(change(b"a"))
    writing = asyncio.ensure_future(store.commit(change(b"b")))
    seen = []
    while not writing.done():
        seen.append({*b"".join(value[::1000] for value in await store.get("o", "first", "large", "last"))})
        await asyncio.sleep(0)

    assert await writing
    assert all(len(marks) == 1 for marks in seen)
    assert [record.value for record in await store.due("job", 1)] == [b"b"] * 30
    assert len(await names(store, "o")) == 3003


async def test_any_changes_leave_what_they_leave_in_memory(store):
    reference = MemoryStore()
    choose = random.Random(1).choice
    owners, known = ["a", "b"], ["job:1", "job:2", "other"]
    values = [b"", b"1", b"2", bytes(70_000), bytes(300_000)]
    for number in range(150):
        changes = [Change(choose(owners)) for _ in range(choose([1, 2]))]
        for change in changes:
            change.drops_all = choose(range(8)) == 0
            change.delete(*choose([[], [choose(known)]]))
            change.expected = choose([{}, {}, {choose(known): choose([None, b"1"])}])
            for _ in range(choose(range(3))):
                expires = choose([None, None, 1, time.time() + 600])
                change.put(choose(known), choose(values), due=choose([None, number]), expires=expires)

        assert await store.commit(*changes) == await reference.commit(*changes)
        if number % 20 == 0:
            await store.sweep()
        assert sorted(await store.due("job", number)) == sorted(await reference.due("job", number))
        for owner in owners:
            assert [record async for record in store.records(owner, "")] == await reference.scan(owner, "")


async def test_a_lease_has_one_holder(store):
    async with store.lease("a"), store.lease("b", wait=0):
        with pytest.raises(TimeoutError):
            await store.lease("a", wait=0.01).__aenter__()
    async with store.lease("a", wait=0):
        pass
