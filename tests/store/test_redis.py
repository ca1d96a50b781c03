"""What is particular to the Redis store, single and Cluster."""

import asyncio
import contextlib
import time

import pytest

from gateway.common.redis_link import RedisLink
from gateway.errors import UnavailableError
from gateway.store import Change
from gateway.store import redis as store_module
from gateway.store.base import PIECE_BYTES

pytestmark = pytest.mark.anyio
on_both = pytest.mark.parametrize("place", ["redis", "cluster"], indirect=True)


class Died(BaseException):
    pass


class Calls:
    """Counts the round trips to Redis. After `left` more of them, the process is as good as dead."""

    count = 0
    left = None


@pytest.fixture
def calls(monkeypatch):
    calls = Calls()
    call = RedisLink._call

    async def counted(*arguments, **options):
        calls.count += 1
        if calls.left == 0:
            raise Died
        if calls.left:
            calls.left -= 1
        return await call(*arguments, **options)

    monkeypatch.setattr(RedisLink, "_call", counted)
    return calls


@pytest.fixture
def clients(place, request):
    if place[0] == "redis":
        return [request.getfixturevalue("shared_redis").client]
    return [node.client for node in request.getfixturevalue("shared_cluster").nodes]


def keys_in(clients):
    return sorted(key for client in clients for key in client.scan_iter() if key != b"toolway:format")


@on_both
async def test_an_ordinary_call_takes_as_few_round_trips_as_order_allows(store, place, calls):
    async def trips(work):
        before = calls.count
        await work
        return calls.count - before

    def changes():
        home = Change("home").put("session", b"1", due=1).put("job:1", b"", due=1, expires=time.time() + 60)
        return Change("list").put("line", b""), home

    await store.commit(*changes())

    assert await trips(store.commit(*changes())) == {"redis": 1, "cluster": 3}[place[0]]
    assert [await trips(store.get("home", "session", "job:1")), await trips(store.scan("home", ""))] == [1, 1]
    await store.sweep()
    assert await trips(store.due("job", 0.5)) == 1


async def test_owners_are_spread_over_a_cluster(cluster_url, shared_cluster, redis_store):
    await redis_store(cluster_url).commit(*(Change(f"session:{number}").put("a", b"") for number in range(30)))

    assert all(node.client.keys("toolway:records:*") for node in shared_cluster.nodes)


@on_both
async def test_what_is_gone_leaves_no_key(store, clients):
    for owner, expires in (("dropped", time.time() + 60), ("deleted", time.time() + 60), ("expired", 1)):
        change = Change(owner).put("job:1", b"", due=1, expires=expires)
        await store.commit(change.put("large", bytes(2 * PIECE_BYTES), expires=expires))

    await store.commit(Change("dropped").drop_all(), Change("deleted").delete("job:1", "large"))
    await store.commit(Change("refused").expect("a", b"").put("job:1", bytes(2 * PIECE_BYTES), due=1))
    await store.sweep()

    assert keys_in(clients) == []


@on_both
async def test_a_writer_that_dies_at_any_call_makes_all_of_its_change_or_none(
    store, place, redis_store, clients, calls, monkeypatch
):
    def change(mark):
        made = Change("o").drop_all().put("job:" + mark, b"", due=1).put("large", mark.encode() * PIECE_BYTES)
        for number in range(600):
            made.put(f"{mark}{number}", b"")
        return made

    outcomes = ""
    for number in range(12):
        await store.commit(change("a"))
        doomed = redis_store(place[1])
        await doomed.open()
        calls.left = number
        with contextlib.suppress(Died):
            await doomed.commit(change("b"))
        calls.left = None

        [job] = await store.due("job", 1)
        outcomes += job.name[-1]
        assert [each async for each in store.records("o", "")] == sorted(change(outcomes[-1]).records)

    assert outcomes.lstrip("a").strip("b") == ""
    assert outcomes[0] + outcomes[-1] == "ab"
    monkeypatch.setattr(store_module, "STALE_SECONDS", 0)
    await store.commit(Change("o").drop_all())
    for _ in range(2):
        await store.due("job", 1)
    assert all(client.ttl(key) > 0 for client in clients for key in keys_in([client]))


async def test_a_line_that_is_ahead_of_its_record_stays_in_the_index(cluster_url, redis_store, monkeypatch):
    writer, reader = redis_store(cluster_url), redis_store(cluster_url)
    decide = writer._decide

    async def after_two_readings(*arguments):
        assert [await reader.due("job", 1) for _ in range(2)] == [[], []]
        return await decide(*arguments)

    monkeypatch.setattr(writer, "_decide", after_two_readings)
    await writer.commit(Change("o").put("job:1", b"", due=1))

    assert len(await reader.due("job", 1)) == 1


@on_both
@pytest.mark.parametrize("error", [3600, -3600])
async def test_a_replica_whose_clock_is_wrong_ends_no_record_early(store, monkeypatch, error):
    await store.commit(Change("o").put("before", b"1", expires=time.time() + 60))
    true_time = time.time

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + error)
        await store.commit(Change("o").put("meanwhile", b"1", expires=time.time() + 60))
        for _ in range(3):
            await store.sweep()
        assert not await store.commit(Change("o").expect("before", None))

    assert await store.get("o", "before", "meanwhile") == [b"1", b"1"]


async def test_a_full_redis_takes_only_what_is_urgent(own_redis, redis_store):
    store = redis_store(own_redis.url)
    many = Change("many")
    for number in range(700):
        many.put(str(number), b"", expires=1 if number % 2 else None)
    await store.commit(many, Change("o").put("a", b"1").put("b", b"1"), Change("dropped").put("a", b"1"))
    own_redis.client.config_set("maxmemory", 1)

    for refused in (Change("o").delete("a").put("c", b""), Change("o").drop_all().put("c", bytes(2 * PIECE_BYTES))):
        with pytest.raises(UnavailableError, match="Redis is full"):
            await store.commit(refused)
    with pytest.raises(UnavailableError, match="Redis is full"):
        await store.lease("a").__aenter__()
    async with store.lease("a", even_when_full=True):
        await store.commit(Change("o").delete("b"), Change("o", even_when_full=True).put("job:1", b"", due=1))
    await store.commit(Change("dropped").drop_all(), Change("many").delete(*map(str, range(600))))
    await store.sweep()

    assert [record.name for record in await store.scan("o", "")] == ["a", "job:1"]
    assert (len(await store.scan("many", "")), await store.scan("dropped", "")) == (50, [])


async def test_a_lease_is_held_against_other_replicas_and_ends_with_its_own(redis_url, redis_store, shared_redis):
    async with redis_store(redis_url).lease("a"):
        with pytest.raises(TimeoutError):
            await redis_store(redis_url).lease("a", wait=0).__aenter__()
        assert 0 < shared_redis.client.ttl("toolway:lease:a") <= store_module.LEASE_SECONDS


@pytest.mark.slow
async def test_a_huge_change_passes_through_redis_in_pieces(own_redis, redis_store):
    own_redis.client.config_set("appendonly", "no")
    own_redis.client.config_set("client-query-buffer-limit", 3 * PIECE_BYTES)
    own_redis.client.config_set("client-output-buffer-limit", f"normal {3 * PIECE_BYTES} 0 0")
    store = redis_store(own_redis.url)
    change = Change("o").put("large", b"12345" * 4_000_000)
    for number in range(20_000):
        change.put(f"small:{number:05}", bytes(300))

    await asyncio.gather(store.commit(change), store.commit(Change("o").expect("a", b"")))

    assert [record async for record in store.records("o", "")] == change.records
