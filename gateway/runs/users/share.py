"""One user's share of a session that other named users have written to as well, and taking it out."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.jobs import Job, queue, webhooks
from gateway.runs import repeats
from gateway.runs.conversations import METADATA, METADATA_AUTHOR
from gateway.runs.records import runs_in
from gateway.session import Entry, Session, layout, values
from gateway.session.reader import PAGE
from gateway.session.records import new_uid
from gateway.store import Change, Record, Store, User
from gateway.tools.files import Workspace, WorkspaceError

_BLANK = "[erased]"
_LARGE_KINDS = ("entry", "value")


@dataclass
class UserShare:
    session: Session
    user: User
    writes: list[layout.Write]
    """Everybody's, in order."""

    @classmethod
    async def of(cls, session: Session, user: User) -> "UserShare":
        return cls(session, user, await session.writes())

    @property
    def entry_ids(self) -> set[int]:
        own = [write for write in self.writes if write.user == self.user.name]
        return {entry_id for write in own for entry_id in range(write.after + 1, write.last + 1)}

    async def files(self) -> list[str]:
        """A turn or an upload ends in a write, so a file is that user's who wrote first after its last change."""
        listed = await asyncio.to_thread(Workspace(self.session.workspace, 0).walk_files)
        times = [write.at for write in self.writes]
        own = []
        for path, modified in listed:
            index = min(bisect_left(times, modified), len(times) - 1)
            if times and self.writes[index].user == self.user.name:
                own.append(path)
        return own


async def take_out(store: Store, session: Session, user: User) -> None:
    """Their entries are blanked in place, and leave the conversation. Doing it again is harmless."""
    share = await UserShare.of(session, user)
    workspace = Workspace(session.workspace, 0)
    for path in await share.files():
        with suppress(WorkspaceError):
            await asyncio.to_thread(workspace.delete, path)
    while True:
        await session.refresh()
        if await store.commit(await _change_without(store, share)):
            return


async def take_notes(store: Store, home: str, user: User) -> None:
    """From a session to whose tape they have added nothing."""
    theirs = [each.name async for each in _small_records(store, home) if _is_theirs(each, user, set())]
    if theirs:
        await store.commit(Change(home).delete(*theirs, *map(repeats.outcome_name, theirs)))


async def _change_without(store: Store, share: UserShare) -> Change:
    record = share.session.record
    change = Change(share.session.home, even_when_full=True).expect(layout.STATE, layout.state_of(record))
    removed = await _blank_entries(change, share)
    runs = await runs_in(store, change.owner)
    own_runs = {run.id for run in runs if run.caller == share.user.digest}
    is_any_other_waiting = any(run.is_background and not run.outcome and run.id not in own_runs for run in runs)
    async for each in _small_records(store, change.owner):
        if _is_theirs(each, share.user, own_runs) or (each.kind == "answer" and not is_any_other_waiting):
            change.delete(each.name, repeats.outcome_name(each.name))
        elif each.kind == "bookmark":  # it has a summary
            change.delete(each.name)
        elif each.name == METADATA_AUTHOR and each.value == share.user.digest.encode():
            change.delete(METADATA, METADATA_AUTHOR)
    others = [name for name in record.everybody if name != share.user.name]
    changed = replace(record, users=others, stamp=new_uid(), last_entry=record.last_entry + 1)
    if changed.response_id in own_runs:
        changed.response_id = msgspec.UNSET
    removal = Entry(id=changed.last_entry, kind="removal", removed=removed)
    change.put(layout.entry_name(record, removal.id), values.row_of(removal))
    return layout.put_whole(change, changed)


async def _blank_entries(change: Change, share: UserShare) -> list[int]:
    """Also every summary that may tell of them. Returns the ids of the messages."""
    session = share.session
    own = share.entry_ids
    first = min(own, default=session.record.last_entry)
    removed = []
    unwanted: set[str] = set()
    wanted: set[str] = set()
    after = 0
    while page := await session.reader.stored_page(after, PAGE):
        for entry in page:
            digests = {value.digest for value in entry.apart.values} if entry.apart else set()
            if entry.id in own or (entry.kind == "summary" and entry.id > first):
                change.put(layout.entry_name(session.record, entry.id), values.row_of(_blank(entry)))
                unwanted |= digests
            else:
                wanted |= digests
            if entry.id in own and entry.kind == "message":
                removed.append(entry.id)
        after = page[-1].id
    change.delete(*map(layout.value_name, unwanted - wanted))
    return removed


def _blank(entry: Entry) -> Entry:
    """It keeps its place in the tree, and each call keeps its result."""
    blank = Entry(id=entry.id, parent_id=entry.parent_id, kind=entry.kind, created_at=entry.created_at)
    blank.aside = entry.aside
    if entry.kind in ("summary", "call", "removal"):
        return replace(blank, kind="removal", removed=entry.removed or [])
    if entry.kind == "system" or entry.message is None:
        return blank
    message: dict[str, Any] = {"role": entry.role, "content": _BLANK}
    if entry.role == "tool":
        message["tool_call_id"] = entry.message["tool_call_id"]
    for call in entry.message.get("tool_calls") or ():
        nameless = {"id": call["id"], "type": "function", "function": {"name": "erased", "arguments": "{}"}}
        message.setdefault("tool_calls", []).append(nameless)
    return replace(blank, message=message, hidden=entry.hidden)


async def _small_records(store: Store, home: str) -> AsyncIterator[Record]:
    """All but the tape and its values."""
    after = ""
    while page := await store.scan(home, "", after):
        for record in page:
            if record.kind not in _LARGE_KINDS:
                yield record
        after = page[-1].name
        if page[-1].kind in _LARGE_KINDS:
            after = f"{page[-1].kind};"  # it sorts after every name of that kind


def _is_theirs(record: Record, user: User, runs: set[str]) -> bool:
    parts = record.name.split(":")
    if user.digest in parts or any(f":{run_id}:" in f"{record.name}:" for run_id in runs):
        return True
    if record.name.startswith(layout.WRITES):
        return msgspec.json.decode(record.value, type=layout.Write).user == user.name
    if record.kind == "request" and len(parts) == 2:
        return msgspec.json.decode(record.value, type=repeats.Claimant).caller == user.digest
    if record.kind == queue.KIND:
        job = msgspec.json.decode(record.value, type=Job)
        return job.kind == webhooks.KIND and webhooks.user_in(job) == (user.key, user.name)
    return False
