"""The upgrade itself, on the samples of format 2: killed, raced, put off, and fenced against the earlier release."""

import asyncio
import base64
import hashlib
import hmac
import json
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from itertools import count

import pytest
import redis

from gateway import Change, SessionManager, SqliteStore
from gateway.common.redis_link import RedisLink
from gateway.dashboard import access as dashboard
from gateway.errors import UnavailableError
from gateway.store import RedisStore, lua
from gateway.store.database import SqliteFile
from gateway.upgrade import notes, sessions, writer
from tests.released.test_format_2 import check_sessions, response
from tests.support.background import eventually
from tests.support.model import say
from tests.support.runs import ended

OLD_KEYS = (b"toolway:note:", b"toolway:group:", b"toolway:session:", b"toolway:tape:", b"toolway:values:")
OLD_KEYS += (b"toolway:pieces:", b"toolway:{index}", b"toolway:upgrading")


class Killed(BaseException):
    pass


class OnDisk:
    def __init__(self, sample, folder):
        sample.unpack()
        self.path = folder / ".toolway/sessions.db"
        self._original = self.path.read_bytes()

    def reset(self):
        self.path.write_bytes(self._original)

    async def use(self, work=None):
        store = SqliteStore(self.path)
        try:
            await store.open()
            return work and await work(store)
        finally:
            await store.close()

    def before_each_write(self, patch, hook):
        write = SqliteFile.write
        patch.setattr(SqliteFile, "write", lambda *arguments, **options: hook() or write(*arguments, **options))

    def query(self, sql):
        with closing(sqlite3.connect(self.path)) as db, db:
            return [row[0] for row in db.execute(sql)]

    def owners(self):
        return self.query("SELECT owner FROM owners")

    def old_data(self):
        return self.query("SELECT name FROM sqlite_master WHERE tbl_name GLOB 'old_*'")

    def version(self):
        return self.query("PRAGMA user_version")[0]


class InRedis:
    def __init__(self, sample, url, client):
        self.url = url
        self.client = client
        self._sample = sample
        self.reset()

    def reset(self):
        self.client.flushall()
        self._sample.fill(self.client)

    async def use(self, work=None):
        link = RedisLink(self.url)
        store = RedisStore(link)
        try:
            await store.open()
            return work and await work(store)
        except Killed:
            self.client.delete("toolway:lease:upgrade")  # as a few seconds would
            raise
        finally:
            await link.close()

    def before_each_write(self, patch, hook):
        call = RedisLink._call

        def watched(link, words, source="", **options):
            if words[0] in ("UNLINK", "DEL", "ZREM") or source.endswith((lua.COMMIT, lua.STAGE, lua.INDEX)):
                hook()
            return call(link, words, source, **options)

        patch.setattr(RedisLink, "_call", watched)

    def owners(self):
        return [key.decode()[len("toolway:records:{:") : -1] for key in self.client.scan_iter("toolway:records:*")]

    def old_data(self):
        return [key for key in self.client.scan_iter() if key.startswith(OLD_KEYS)]

    def version(self):
        return int(self.client.get("toolway:format"))


@pytest.fixture(params=["sqlite", "redis", "cluster"])
def kind(request):
    return request.param


@pytest.fixture
def store(kind):
    """The name of the sample."""
    return "sqlite" if kind == "sqlite" else "redis"


@pytest.fixture
def old(kind, sample, tmp_path, request):
    if kind == "sqlite":
        yield OnDisk(sample, tmp_path)
        return
    sample.unpack()
    url = request.getfixturevalue(f"{kind}_url")
    with (redis.Redis if kind == "redis" else redis.RedisCluster).from_url(url) as client:
        yield InRedis(sample, url, client)


async def contents(old):
    """Every record, and which are due. A relayed response's session is new, so its times are left out."""

    async def read(store):
        found = {}
        for owner in old.owners():
            async for record in store.records(owner, ""):
                # In Redis, an expiry counts from when the sample was loaded.
                value = re.sub(rb'(?<="expires_at":)[\d.]+(?=}$)', b"", record.value)
                name = re.sub(r":[\d.]+:", ":", record.name, count=1) if owner == "unowned" else record.name
                found[owner, name] = value, record.expires is None
        [relayed] = [home for home, name in found if name == "run:resp_1"]
        del found[relayed, "settings"], found[relayed, "session"]
        return found, [
            sorted((record.owner, record.name) for record in await store.due(kind, 1e12))
            for kind in ("job", "wait", "session")
        ]

    return await old.use(read)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_kill_at_any_write_loses_nothing(old, kind, monkeypatch):
    """A cluster takes each change and each key by itself, so there it is tried at every eleventh write."""
    monkeypatch.setattr(writer, "_RECORDS_AT_ONCE", 20)
    monkeypatch.setattr(sessions, "_SESSIONS_AT_ONCE", 5)
    await old.use()
    expected = await contents(old)

    for survived in count(step=11 if kind == "cluster" else 1):
        old.reset()
        writes = count()

        def die_in_time(writes=writes, survived=survived):
            if next(writes) >= survived:
                raise Killed

        with monkeypatch.context() as patch, suppress(Killed):
            old.before_each_write(patch, die_in_time)
            await old.use()
            break
        assert old.version() == 3, "an earlier release must refuse the store by now"
        await old.use()

        assert (await contents(old), old.old_data()) == (expected, []), survived
    assert survived > 15


DOOMED = """
import asyncio, itertools, os, signal, sys
from gateway import SqliteStore
from gateway.common.redis_link import RedisLink
from gateway.store import RedisStore
from gateway.upgrade import sessions, writer

async def main(where, last_commit):
    writer._RECORDS_AT_ONCE = 20
    sessions._SESSIONS_AT_ONCE = 5
    store = RedisStore(RedisLink(where)) if "://" in where else SqliteStore(where)
    commit = type(store).commit
    numbers = itertools.count(1)

    def commit_and_die(*arguments):
        if next(numbers) == int(last_commit):
            asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGKILL)
        return commit(*arguments)

    type(store).commit = commit_and_die
    await store.open()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["sqlite", "redis"])
async def test_processes_that_are_killed_with_a_commit_on_its_way_lose_nothing(old, kind):
    await old.use()
    expected = await contents(old)
    old.reset()

    for last_commit in ("3", "8"):
        where = old.path if kind == "sqlite" else old.url
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", DOOMED, where, last_commit)
        assert (await process.wait(), bool(old.old_data())) == (-signal.SIGKILL, True)
    await old.use()

    assert (await contents(old), old.old_data()) == (expected, [])


@pytest.mark.anyio
async def test_every_note_is_understood_and_the_old_data_goes(old):
    await old.use()

    assert (notes.UNREAD in old.owners(), old.old_data()) == (False, [])


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["redis", "cluster"])
async def test_replicas_that_start_together_upgrade_once(old, caplog):
    async def count_sessions(store):
        return len([each async for each in SessionManager(store).list_sessions(key=None)])

    assert await asyncio.gather(*(old.use(count_sessions) for _ in range(3))) == [13] * 3
    assert caplog.text.count("is being upgraded") == 1


READER = """
import asyncio, sys
from gateway import SessionManager, SqliteStore

async def main():
    sessions = SessionManager(SqliteStore(sys.argv[1]))
    input()
    session = await sessions.get_session("trip", key="ops")
    print((await session.get_messages())[-1]["content"])

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite"])
def test_programs_with_no_kit_that_start_together_upgrade_once(old):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    programs = [subprocess.Popen([sys.executable, "-c", READER, old.path], text=True, **pipes) for _ in range(2)]
    for each in programs:
        print(file=each.stdin, flush=True)

    outputs = [each.communicate() for each in programs]

    assert [printed for printed, _ in outputs] == ["It is 42.\n"] * 2
    assert "".join(logged for _, logged in outputs).count("is being upgraded") == 1


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["sqlite"])
async def test_an_earlier_release_that_is_still_running_can_write_no_more(old):
    with closing(sqlite3.connect(old.path, isolation_level=None)) as earlier:
        earlier.execute("UPDATE sessions SET last_active = last_active")

        await old.use()

        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            earlier.execute("UPDATE sessions SET last_active = last_active")


@pytest.mark.anyio
async def test_a_process_that_has_been_overtaken_writes_nothing(old):
    async def overtake(store):
        await store.commit(Change("upgrade").drop_all())
        first, second = writer.Writer(store), writer.Writer(store)
        await first.begin()
        await second.begin()
        await first.add(Change("o").put("late", b""))
        with pytest.raises(UnavailableError):
            await first.flush()
        return await store.scan("o", "")

    assert await old.use(overtake) == []


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_note_that_cannot_be_read_is_kept_and_stops_nothing(old, caplog):
    old.query("UPDATE notes SET value = CAST('{' AS BLOB) WHERE name = 'response:1:resp_1'")

    assert await old.use(lambda store: store.value(notes.UNREAD, "response:1:resp_1")) == b"{"
    assert "response:1:resp_1" in caplog.text


@pytest.mark.parametrize("kind", ["cluster"])
def test_a_cluster_is_upgraded(old, serve, model, sample, settings):
    gateway = serve(*sample.tools(), **settings, redis_url=old.url)
    check_sessions(gateway, model, sample.facts)
    model.will(say("Both are done."))

    gateway.approve(gateway.approvals()[0])

    assert ended(gateway, response(gateway, sample.facts["waiting"])).output_text == "Both are done."


@pytest.mark.parametrize("kind", ["redis"])
@pytest.mark.parametrize("fault", ["away", "full"])
def test_a_redis_that_cannot_be_upgraded_at_the_start_is_later(
    serve, model, sample, settings, own_redis, fault, monkeypatch
):
    monkeypatch.setattr("gateway.store.redis.UPGRADE_RETRY_SECONDS", 0.1)
    sample.unpack()
    sample.fill(own_redis.client)
    if fault == "away":
        own_redis.stop()
    else:
        own_redis.client.config_set("maxmemory", 1)
    gateway = serve(*sample.tools(), **settings, redis_url=own_redis.url)
    assert gateway.http.get("/api/sessions/trip").status_code == 503

    own_redis.start().client.config_set("maxmemory", 0)

    eventually(lambda: gateway.http.get("/api/sessions/trip").status_code == 200)
    check_sessions(gateway, model, sample.facts)


# What a kill of the earlier release left half done


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_verdict_that_its_run_had_yet_to_hear_counts(old, serve, model, sample, settings):
    name = f"decision:1:{sample.facts['approval']['id']}"
    verdict = '{"approve":true,"decided_by":"ops","decided_at":1,"arguments":{"amount":5}}'
    old.query(
        f"INSERT INTO notes SELECT '{name}', uid, 1e11, CAST('{verdict}' AS BLOB) FROM sessions WHERE session_id='desk'"
    )
    model.will(say("Both are done."))

    gateway = serve(*sample.tools(), **settings)

    assert ended(gateway, response(gateway, sample.facts["waiting"])).output_text == "Both are done."
    assert sample.done == ["refunded 5"]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_cancellation_that_its_run_had_yet_to_hear_counts(old, serve, sample, settings):
    old.query(f"INSERT INTO notes VALUES ('run:1:{sample.facts['waiting']}:cancel', NULL, 1e11, x'31')")

    gateway = serve(*sample.tools(), **settings)

    assert ended(gateway, response(gateway, sample.facts["waiting"])).status == "cancelled"
    assert (sample.done, gateway.approvals()) == ([], [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_run_that_had_ended_gets_the_response_that_was_not_stored(old, serve, sample, settings):
    finished = sample.facts["finished"]["id"]
    without_body = "CAST(json_remove(CAST(value AS TEXT), '$.body', '$.place') AS BLOB)"
    old.query(f"UPDATE notes SET value = {without_body} WHERE name = 'response:1:{finished}'")

    gateway = serve(*sample.tools(), **settings)

    assert (response(gateway, finished).output_text, sample.done) == ("Paid 4.", [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_side_effect_that_was_only_about_to_start_is_not_started_again(old, serve, sample, settings):
    emptied = "CAST(json_remove(CAST(value AS TEXT), '$.side_effects', '$.reply', '$.report') AS BLOB)"
    old.query(f"UPDATE notes SET value = {emptied} WHERE name GLOB 'request:*'")

    gateway = serve(*sample.tools(), **settings)

    assert gateway.post_chat("Pay", model="agent", headers={"idempotency-key": "broken"}).status_code == 424


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_sign_out_still_counts(old, serve, sample, settings):
    key = {"name": "boss", "key": "the-secret-of-the-boss", "admin": True}
    claim = f"1.{b'boss'.hex()}.{int(time.time()) + 600}.0011223344556677"
    cookie = f"{claim}.{hmac.new(key['key'].encode(), f'dashboard:{claim}'.encode(), 'sha256').hexdigest()}"
    name = f"signed-out:1:{hashlib.sha256(cookie.encode()).hexdigest()}"
    old.query(f"INSERT INTO notes VALUES ('{name}', NULL, strftime('%s') + 600, x'31')")

    browser = serve(*sample.tools(), **settings | {"keys": [key]}).using(None).http

    assert browser.get("/dashboard", headers={"cookie": f"{dashboard.COOKIE}={cookie}"}).status_code == 401


@pytest.mark.parametrize("kind", ["sqlite"])
def test_an_idempotency_key_repeats_its_background_response(old, serve, sample, settings):
    finished = sample.facts["finished"]["id"]
    queued = base64.b64encode(json.dumps({"id": finished}).encode()).decode()
    reply = {"status": 200, "content_type": "application/json", "body": queued}
    progress = json.dumps({"fingerprint": "", "side_effects": ["a background response"], "reply": reply})
    old.query(f"UPDATE notes SET value = CAST('{progress}' AS BLOB) WHERE name GLOB 'request:*'")
    responses = serve(*sample.tools(), **settings).openai.responses

    repeat = responses.create(
        model="agent", input="Pay 4", background=True, extra_headers={"idempotency-key": "broken"}
    )

    assert (repeat.id, sample.done) == (finished, [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_entries_that_were_kept_apart_for_their_size_carry_on(old, serve, model, sample, settings):
    old.query("INSERT INTO pieces SELECT uid, '', id, entry FROM entries WHERE id % 2")
    old.query("UPDATE entries SET entry = x'' WHERE id % 2")

    check_sessions(serve(*sample.tools(), **settings), model, sample.facts)
