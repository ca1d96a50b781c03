"""The store that replicas share. A session's keys have one hash tag, so that its scripts work on a cluster."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import msgspec

from gateway.common.redis_link import EVEN_WHEN_FULL, Argument, RedisLink
from gateway.common.tasks import uninterrupted
from gateway.errors import ConfigError, LostError, UnavailableError
from gateway.session.records import STORE_VERSION, SessionRecord, check_format, new_uid
from gateway.session.stores import lua
from gateway.session.stores.base import PIECE_BYTES, Store, is_urgent, pieces

LEASE_SECONDS = 6
"""How long a crashed replica holds up a session. A living one renews its lease three times in that span."""
CHECK_SECONDS = 60
"""How often the policy and the format are read again. An operator can change them, and so can a failover."""

_FORMAT = "toolway:format"
_INDEXES = _NAMES, _DUE, _GONE = "toolway:{index}:names", "toolway:{index}:due", "toolway:{index}:gone"
_PIECES = b"toolway:pieces:"
_ROWS_AT_ONCE = 1000
_RECORD = msgspec.json.Decoder(SessionRecord)


class RedisStore(Store):
    """Sorted sets index the sessions by name and by expiry, and the markers of deleted ones by name. They cannot change
    atomically with a session on a cluster, so a session is indexed before it exists and unindexed after, and readers
    skip what is stale."""

    keeps_values = True
    shares_leases = True

    def __init__(self, redis: RedisLink) -> None:
        super().__init__()
        self._redis = redis
        self._is_usable = False
        self._checked_at = 0.0
        self._holder = new_uid()
        self._renewals: dict[str, asyncio.Task[None]] = {}

    async def open(self) -> None:
        with suppress(UnavailableError):  # a plain relay works without Redis, so the check waits for it
            await self._check()

    async def warning(self) -> str | None:
        if await self._redis.eviction_policies():
            return None
        return (
            "Redis does not tell its maxmemory-policy. Let its user run INFO, or make sure that the policy is "
            "noeviction: any other can drop permissions, spend, and the records that keep side effects from repeating."
        )

    async def load(self, key: str, session_id: str) -> SessionRecord | None:
        fields = ("record", "last_entry", "last_active", "tokens_spent")
        encoded, last_entry, last_active, spent = await self._command("HMGET", self._keys(key, session_id)[0], *fields)
        if encoded is None:
            return None
        record = _RECORD.decode(encoded)
        record.last_entry, record.last_active, record.tokens_spent = int(last_entry), float(last_active), int(spent)
        return record

    async def swap(self, old: SessionRecord | None, new: SessionRecord | None) -> bool:
        either = old or new
        assert either
        same = bool(old and new and old.uid == new.uid)
        if new and not same:
            await self._index(new, even_when_full=new.gone)
        values = (new.uid, new.stamp, msgspec.json.encode(new), new.last_active, new.tokens_spent) if new else ("",)
        keys = self._keys(either.key, either.session_id)
        script = EVEN_WHEN_FULL + lua.SWAP if same else lua.SWAP
        swapped = bool(await self._script(script, keys, [old.stamp if old else "", *values]))
        if not same and (loser := old if swapped else new):
            await self._script(lua.UNINDEX, _INDEXES, [_member(loser)])
        return swapped

    async def sessions(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        found = [record for index in (_NAMES, _GONE) for record in await self._listed(index, key, after, limit)]
        return sorted(found, key=lambda record: (record.key, record.session_id))[:limit]

    async def living(self, key: str | None, after: tuple[str, str] | None, limit: int) -> list[SessionRecord]:
        return await self._listed(_NAMES, key, after, limit)

    async def _listed(
        self, index: str, key: str | None, after: tuple[str, str] | None, limit: int
    ) -> list[SessionRecord]:
        start: str | bytes = "({}\0{}\x01".format(*max(after or ("", ""), (key or "", "")))
        end = "+" if key is None else f"({key}\x01"
        records: list[SessionRecord] = []
        while len(records) < limit:
            if not (members := await self._command("ZRANGEBYLEX", index, start, end, "LIMIT", 0, limit)):
                break
            for member in members:
                record = await self._indexed(member)
                if record and record.gone and index == _NAMES:  # where format 1 kept it
                    await self._index(record, even_when_full=True)
                elif record:
                    records.append(record)
            start = b"(" + members[-1]
        return records[:limit]

    async def due(self, now: float, limit: int) -> list[SessionRecord]:
        """Activity does not update the index, so a session that has been used since is put back for later."""
        due: list[SessionRecord] = []
        while len(due) < limit:
            members = await self._command("ZRANGEBYSCORE", _DUE, "-inf", now, "LIMIT", len(due), limit - len(due))
            if not members:
                break
            for member in members:
                if (record := await self._indexed(member)) is None:
                    await self._script(lua.UNINDEX, _INDEXES, [member])
                elif (record.expires_at or 0) <= now:
                    due.append(record)
                else:
                    await self._index(record, even_when_full=True)
        return due

    async def append(self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int) -> bool:
        return await self.append_with_values(record, last_entry, rows, tokens, {})

    async def append_with_values(
        self, record: SessionRecord, last_entry: int, rows: list[bytes], tokens: int, values: Mapping[str, bytes]
    ) -> bool:
        keys, writer = self._keys(record.key, record.session_id), new_uid()
        if not rows:
            return bool(await self._script(EVEN_WHEN_FULL + lua.TOUCH, keys, [record.uid, time.time(), tokens]))
        steps: list[Sequence[Argument]] = [
            (f"{digest}:{number}", piece) for digest in values for number, piece in enumerate(pieces(values[digest]))
        ]
        steps += [("", *batch) for batch in _batches(rows)]
        try:
            for number, step in enumerate(steps, 1):
                head = (record.uid, last_entry, writer, number, len(steps), time.time(), tokens)
                outcome = await self._script(lua.APPEND, keys, [*head, *step])
                if outcome < 0:
                    raise LostError.of(record.session_id)
                if not outcome:
                    return False
        except UnavailableError:
            if number > 1:
                with suppress(UnavailableError):  # the next writer will do it
                    await self._script(lua.ABANDON, keys, [writer])
            raise
        return True

    async def entries(self, record: SessionRecord, after: int, limit: int) -> list[bytes]:
        keys, more = self._keys(record.key, record.session_id), True
        rows: list[bytes] = []
        while more:
            wanted = (after + len(rows), limit - len(rows), PIECE_BYTES)
            more, page = await self._script(lua.ENTRIES, keys, [record.uid, *wanted])
            rows += page
        return rows

    async def is_intact(self, record: SessionRecord) -> bool:
        return bool(await self._script(lua.IS_INTACT, self._keys(record.key, record.session_id), [record.uid]))

    async def value(self, record: SessionRecord, digest: str) -> bytes | None:
        values = self._keys(record.key, record.session_id)[2]
        found: list[bytes] = []
        while not found or len(found[-1]) == PIECE_BYTES:
            if (piece := await self._command("HGET", values, f"{digest}:{len(found)}")) is None:
                break
            found.append(piece)
        return b"".join(found) or None

    async def put_note(
        self, name: str, value: bytes, ttl: float, *, group: str | None = None, only_new: bool = False
    ) -> bool:
        """A large note is written as a list of pieces under a name of its own, and then the note points to that."""
        now, lifetime = int(time.time() * 1000), math.ceil(ttl * 1000)
        if group:
            await self._script(lua.JOIN_GROUP, [f"toolway:group:{group}"], [name, now + lifetime, now])
        if len(value) <= PIECE_BYTES and not value.startswith(_PIECES):
            return await self._set_note(name, value, lifetime, only_new)
        pointer, stored = _PIECES + new_uid().encode(), False
        try:
            for piece in pieces(value):
                await self._script(lua.ADD_PIECE, [pointer.decode()], [piece, lifetime])
            stored = await self._set_note(name, b"%s %d" % (pointer, len(pieces(value))), lifetime, only_new)
        finally:
            if not stored:
                with suppress(UnavailableError):  # it expires by itself
                    await self._command("UNLINK", pointer)
        return stored

    async def _set_note(self, name: str, value: bytes, lifetime: int, only_new: bool) -> bool:
        stored, replaced = await self._script(lua.SET_NOTE, [f"toolway:note:{name}"], [value, lifetime, int(only_new)])
        await self._drop_pieces(replaced)
        return bool(stored)

    async def get_note(self, name: str) -> bytes | None:
        tried = None
        while (value := await self._command("GET", f"toolway:note:{name}")) != tried:
            if value is None or not value.startswith(_PIECES):
                return cast(bytes | None, value)
            pointer, count = value.split()
            found = [await self._command("LINDEX", pointer, number) for number in range(int(count))]
            if all(found):
                return b"".join(found)
            tried = value  # it has expired, or been replaced while we read it
        return None

    async def delete_note(self, name: str) -> None:
        await self._drop_pieces(await self._script(lua.DELETE_NOTE, [f"toolway:note:{name}"], []))

    async def delete_from_group(self, name: str, group: str) -> None:
        await self.delete_note(name)
        await self._command("ZREM", f"toolway:group:{group}", name)

    async def _drop_pieces(self, start_of_note: bytes) -> None:
        if start_of_note.startswith(_PIECES):
            await self._command("UNLINK", start_of_note.split()[0])

    async def notes(self, group: str) -> dict[str, bytes]:
        return {name: value async for name in self._members(group) if (value := await self.get_note(name)) is not None}

    async def note_names(self, prefix: str) -> list[str]:
        await self._ready()
        keys = await self._redis.keys_under(f"toolway:note:{prefix}")
        return sorted(key.removeprefix("toolway:note:") for key in keys)

    async def drop_notes(self, group: str) -> None:
        async for name in self._members(group):
            await self.delete_note(name)
        await self._command("UNLINK", f"toolway:group:{group}")

    async def _members(self, group: str) -> AsyncIterator[str]:
        cursor = None
        while cursor != b"0":
            cursor, found = await self._command("ZSCAN", f"toolway:group:{group}", cursor or 0, "COUNT", _ROWS_AT_ONCE)
            for name in found[::2]:
                yield name.decode()

    async def _claim(self, name: str) -> bool:
        if claimed := await self._hold(name):
            self._renewals[name] = asyncio.create_task(self._renew(name))
        return claimed

    async def _hold(self, name: str) -> bool:
        """A full Redis refuses a new turn before it has cost anything, but lets a running one keep its lease."""
        script = EVEN_WHEN_FULL + lua.CLAIM if name in self._renewals else lua.CLAIM
        return bool(await self._script(script, [f"toolway:lease:{name}"], [self._holder, LEASE_SECONDS]))

    async def _renew(self, name: str) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            with suppress(UnavailableError):  # if the lease is lost, the tape refuses the later of the two writers
                await self._hold(name)

    async def _release(self, name: str) -> None:
        self._renewals.pop(name).cancel()
        await uninterrupted(self._let_go(name))

    async def _let_go(self, name: str) -> None:
        with suppress(UnavailableError, TimeoutError):  # it expires by itself, and the client is waiting
            async with asyncio.timeout(0.5):
                await self._script(lua.RELEASE, [f"toolway:lease:{name}"], [self._holder])

    def _keys(self, key: str, session_id: str) -> list[str]:
        address = self.address(key, session_id)
        return [f"toolway:{kind}:{{{address}}}" for kind in ("session", "tape", "values", "unfinished")]

    async def _index(self, record: SessionRecord, *, even_when_full: bool) -> None:
        script = lua.INDEX_AS_GONE if record.gone else lua.INDEX
        await self._script(
            EVEN_WHEN_FULL + script if even_when_full else script, _INDEXES, [_member(record), record.expires_at or ""]
        )

    async def _indexed(self, member: bytes) -> SessionRecord | None:
        key, session_id, uid = member.decode().rsplit("\0", 2)
        record = await self.load(key, session_id)
        return record if record and record.uid == uid else None

    async def _command(self, *args: bytes | str | float) -> Any:
        await self._ready()
        return await self._redis.command(*args)

    async def _script(self, source: str, keys: Sequence[str], args: Sequence[Argument]) -> Any:
        await self._ready()
        if is_urgent.get():
            source = EVEN_WHEN_FULL + source
        return await self._redis.script(source, keys, args)

    async def _ready(self) -> None:
        try:
            if not self._is_usable:
                await self._check()
            elif time.monotonic() >= self._checked_at + CHECK_SECONDS:
                self._checked_at = time.monotonic()
                with suppress(UnavailableError):  # one node of a cluster may be away, and must not stop the others
                    await self._check()
        except ConfigError as error:
            self._is_usable = False
            raise UnavailableError(str(error)) from None

    async def _check(self) -> None:
        """The policy comes first, so that a Redis that is refused is left as it was."""
        evicting = await self._redis.eviction_policies() - {"noeviction"}
        if evicting:
            # Every note has an expiry, so the volatile policies drop keys and budgets too.
            raise ConfigError(
                f"Redis has maxmemory-policy {min(evicting)}, so when it is full it drops permissions, spend, and the "
                "records that keep side effects from repeating. Set maxmemory-policy to noeviction, in redis.conf or "
                "in your provider's settings."
            )
        found = await self._redis.script(EVEN_WHEN_FULL + lua.UPGRADE, [_FORMAT], [STORE_VERSION])
        check_format(found, "The data in Redis")
        self._is_usable = True
        self._checked_at = time.monotonic()


def _member(record: SessionRecord) -> str:
    return f"{record.key}\0{record.session_id}\0{record.uid}"


def _batches(rows: list[bytes]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for row in rows:
        if batch and (size + len(row) > PIECE_BYTES or len(batch) == _ROWS_AT_ONCE):
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += len(row)
    yield batch
