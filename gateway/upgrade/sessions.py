"""Moving the sessions. Their tapes are most of a store, so each old one is deleted as soon as it has been copied."""

import msgspec

from gateway.session import SessionRecord, layout
from gateway.store import Change
from gateway.upgrade import users
from gateway.upgrade.old import OldData
from gateway.upgrade.runs import is_unfinished
from gateway.upgrade.writer import Writer

_SESSIONS_AT_ONCE = 50


async def move_sessions(old: OldData, writer: Writer) -> dict[str, str]:
    """Returns their homes, by their uids."""
    homes = {}
    copied: list[SessionRecord] = []
    async for session in old.sessions():
        home = layout.home_of(session.key, session.session_id)
        homes[session.uid] = home
        if not await writer.store.value(home, layout.STATE):  # else its old tape may have gone already
            await _copy(old, writer, session, home)
        copied.append(session)
        if len(copied) == _SESSIONS_AT_ONCE or session.last_entry > 1000:
            await writer.flush()
            await old.delete_tapes(copied)
            copied = []
    await writer.flush()
    await old.delete_tapes(copied)
    return homes


async def _copy(old: OldData, writer: Writer, session: SessionRecord, home: str) -> None:
    async for digest, value in old.values(session):
        await writer.add(Change(home).put(layout.value_name(digest), value))
    entry_id = 0
    async for row in old.rows(session):
        entry_id += 1
        await writer.add(Change(home).put(layout.entry_name(session, entry_id), row))
    if session.response_id and not await is_unfinished(old, session.response_id):
        session.response_id = msgspec.UNSET
    await writer.add(layout.listing(session), *users.of_session(session, home), layout.put_whole(Change(home), session))
