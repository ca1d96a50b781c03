"""Finding a key's users, and what each of them has in the store."""

from collections.abc import AsyncIterator
from datetime import timedelta
from pathlib import Path

import msgspec

from gateway.identity.places import caller_folder
from gateway.records.ledger import Ledger
from gateway.runs.engine import Engine
from gateway.runs.users import unowned
from gateway.session import Session, SessionRecord, layout
from gateway.session.records import new_uid
from gateway.store import Change, Store, User, users

_SLACK = timedelta(milliseconds=1)


async def list_users(engine: Engine, key: str, after: str, limit: int) -> list[str]:
    """Those of whom the store or the ledger has had something, in the order of their names."""
    prefix = users.line_of(key, "")
    names: set[str] = set()
    last = users.line_of(key, after)
    while len(names) < limit and (lines := await engine.store.scan(users.USERS, prefix, last, limit)):
        names.update(line.value.decode() or line.name.removeprefix(prefix) for line in lines)
        last = lines[-1].name
    if engine.recorder.ledger:
        names.update(await engine.recorder.ledger.users(key, after, limit))
    return sorted(names)[:limit]


async def is_known(engine: Engine, key: str, name: str) -> bool:
    if await engine.store.value(users.USERS, users.line_of(key, name)) is not None:
        return True
    ledger = engine.recorder.ledger
    return ledger is not None and await ledger.has_user(key, name)


async def keys_with_users(engine: Engine) -> list[str]:
    """With those that have been deleted since."""
    keys = set(await engine.recorder.ledger.keys_with_users()) if engine.recorder.ledger else set()
    after = ""
    while lines := await engine.store.scan(users.USERS, "", after, 1):
        key = lines[0].name.partition(users.SEPARATOR)[0]
        keys.add(key)
        after = key + "\x02"  # it sorts after all of that key's lines
    return sorted(keys)


async def sessions_of(engine: Engine, user: User) -> AsyncIterator[tuple[str, SessionRecord]]:
    """Each with its id. They include the tapes of their responses, and the markers of sessions that were deleted."""
    account = users.account_of(user.key, user.name)
    async for link in engine.store.records(users.index_of(user.digest), users.SESSIONS):
        session_id, uid = layout.read_link(link.name)
        record = await layout.load(engine.store, layout.home_of(account, session_id))
        if record and (record.uid == uid or record.gone):
            yield session_id, record


def is_shared(record: SessionRecord, user: User) -> bool:
    return any(name != user.name for name in record.everybody)


def folder_of(engine: Engine, user: User) -> Path:
    """Their workspace outside any session."""
    return caller_folder(engine.sessions.workspaces, user.digest)


async def attribute_earlier_sessions(engine: Engine, user: User) -> None:
    """Earlier formats did not say who wrote to a session that has no `user`. The ledger knows who used it when."""
    ledger = engine.recorder.ledger
    if ledger is None:
        return
    await unowned.find_theirs(engine, ledger, user)
    for session_id in await ledger.sessions_of(user.key, user.name):
        home = layout.home_of(user.key, session_id)
        while True:
            session, [last] = await engine.sessions.at_home(home, layout.UNATTRIBUTED)
            if session is None or last is None or await _attribute(engine.store, ledger, session, int(last)):
                break


async def _attribute(store: Store, ledger: Ledger, session: Session, last: int) -> bool:
    """The entries up to `last`. False if the session has changed meanwhile."""
    record = session.record
    requests = await ledger.turns_in(record.key, record.session_id, record.created_at)
    change = Change(session.home).expect(layout.STATE, layout.state_of(record)).delete(layout.UNATTRIBUTED)
    names = dict.fromkeys(record.everybody)
    after = 0
    while after < last and (page := await session.reader.stored_page(after, last - after)):
        for entry in page:
            # A turn's entries come before its request ends, and after those of the turn that it queued behind.
            while requests and requests[0].ended_at + _SLACK < entry.created_at:
                requests.pop(0)
            if requests and requests[0].created_at <= entry.created_at and (name := requests[0].user):
                names[name] = None
                layout.Write(name, entry.created_at.timestamp(), entry.id - 1, entry.id).add_to(change)
        after = page[-1].id
    changed = msgspec.structs.replace(record, users=list(names) or msgspec.UNSET, stamp=new_uid())
    return await store.commit(*layout.linking(changed, names), layout.put_whole(change, changed))
