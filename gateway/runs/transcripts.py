"""Storing a transcript once, although its client sends all of it, with no ids, in each request for a response.

What a request repeats is its items up to the last reply. Responses of one caller whose repeated items begin alike share
one copy, which is the latest's: each earlier one has a `Use` of its beginning. So the copy expires with the latest, and
is cut back when that is deleted.

Only the client's own words are shared. Two chats may have the same ones, so neither gets the other's steps or files.

| record, after `transcript:CALLER:` | holds |
|---|---|
| `ID:items` | The copy, as JSON lines |
| `ID:latest` | The latest `Use`. A change to the copy expects it. |
| `ID:use:…` | Each `Use`, the latest first |
| `end:DIGEST` | The latest `Use` again, where the next request can find it by its items |
"""

import hashlib
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from gateway.core.ask import Ask
from gateway.dialects.responses.items import Item, is_of_reply
from gateway.runs.records import RunRecord, Use
from gateway.session import Session
from gateway.store import Change, Store, User
from gateway.store.users import commit_for

_LEAST_BYTES = 4096
"""A shorter input costs less to store again than to look up."""
_REPLIES_TRIED = 16
_MOST_USES = 10**12


def is_resent(ask: Ask, items: list[Item]) -> bool:
    """Whether the request's input is a long transcript, and all that places it. `ask` is as it came."""
    storage = ask.storage
    if storage is None or len(ask.fields.get("input", b"")) < _LEAST_BYTES:
        return False
    if storage.previous or storage.conversation or storage.quoted or storage.background:
        return False
    return any(map(is_of_reply, items))


class Repeated:
    """The items of a request up to its last reply. There must be one."""

    def __init__(self, items: list[Item], session: Session | None) -> None:
        """In a `session`, the copy goes with that."""
        ends = _ends_of_replies(items)
        self.count = ends[-1]
        self._session = session
        self._digests: list[str] = []
        """Of the lines up to the end of each reply."""
        pieces = []
        digest = hashlib.sha256()
        encoder = msgspec.json.Encoder()
        for start, end in pairwise([0, *ends]):
            pieces.append(encoder.encode_lines(items[start:end]))
            digest.update(pieces[-1])
            self._digests.append(digest.hexdigest()[:32])
        self._lines = b"".join(pieces)

    async def store(self, store: Store, run: RunRecord, person: User | None) -> Use:
        """As the new end of the copy that they go on from, or else as a copy of their own."""
        home = self._session.home if self._session else f"transcript:{run.caller}:{self._digests[0]}"
        first = Use(
            home=home,
            caller=run.caller,
            run_id=run.id,
            copy=run.id,
            number=0,
            size=len(self._lines),
            digest=self._digests[-1],
            expires=run.expires_at,
        )
        tried = [_end_name(run.caller, digest) for digest in reversed(self._digests[-_REPLIES_TRIED:])]
        found = next(filter(None, await store.get(home, *tried)), None)
        if found:
            latest = _decode(found)
            use = replace(first, copy=latest.copy, number=latest.number + 1, expires=_later(latest, first))
            change = self._change(home).expect(_name(latest, "latest"), found)
            change.delete(_end_name(run.caller, latest.digest))
            if await commit_for(person, store, _put_latest(change, use, self._lines)):
                return use
        await commit_for(person, store, _put_latest(self._change(home), first, self._lines))
        return first

    def _change(self, home: str) -> Change:
        """It fails where the session has gone, and then so does the run's own write."""
        return self._session.change() if self._session else Change(home)


async def read(store: Store, use: Use) -> list[Item] | None:
    """None once its response has been deleted."""
    kept, lines = await store.get(use.home, _use_name(use), _name(use, "items"))
    if kept is None or lines is None:
        return None
    return msgspec.json.Decoder(Item).decode_lines(lines[: use.size])


async def release(store: Store, use: Use) -> None:
    """Delete the items that no other response needs. Doing so twice is harmless."""
    while True:
        kept, latest = await store.get(use.home, _use_name(use), _name(use, "latest"))
        if kept is None or await store.commit(await _change_without(store, use, latest)):
            return


async def _change_without(store: Store, use: Use, latest: bytes | None) -> Change:
    """It fails if the copy has changed since `latest` was read."""
    change = Change(use.home, even_when_full=True).delete(_use_name(use))
    if latest and _decode(latest).run_id != use.run_id:  # a later one has all of its items
        return change.expect(_use_name(_decode(latest)), latest)
    change.expect(_name(use, "latest"), latest)
    change.delete(_name(use, "latest"), _name(use, "items"), _end_name(use.caller, use.digest))
    earlier = await store.scan(use.home, _name(use, "use:"), _use_name(use), limit=1)
    lines = await store.value(use.home, _name(use, "items")) if earlier else None
    if lines is None:
        return change
    [record] = earlier
    new_latest = _decode(record.value)
    return _put_latest(change.expect(record.name, record.value), new_latest, lines[: new_latest.size])


def _put_latest(change: Change, use: Use, lines: bytes) -> Change:
    for name in (_name(use, "latest"), _use_name(use), _end_name(use.caller, use.digest)):
        change.put(name, msgspec.json.encode(use), expires=use.expires)
    return change.put(_name(use, "items"), lines, expires=use.expires)


def _ends_of_replies(items: list[Item]) -> list[int]:
    """For each reply, how many items there are up to its end."""
    marks = [*map(is_of_reply, items), False]
    return [count for count in range(1, len(marks)) if marks[count - 1] and not marks[count]]


def _later(one: Use, other: Use) -> float | None:
    if one.expires is None or other.expires is None:
        return None
    return max(one.expires, other.expires)


def _decode(stored: bytes) -> Use:
    return msgspec.json.decode(stored, type=Use)


def _name(use: Use, part: str) -> str:
    return f"transcript:{use.caller}:{use.copy[:200]}:{part}"


def _use_name(use: Use) -> str:
    return _name(use, f"use:{_MOST_USES - use.number:013}:{use.run_id[:200]}")


def _end_name(caller: str, digest: str) -> str:
    return f"transcript:{caller}:end:{digest}"
