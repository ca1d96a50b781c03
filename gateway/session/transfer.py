"""Sessions as JSONL: a header line for each session, then a line for each of its entries."""

import asyncio
import io
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import replace

from gateway.config import Limits
from gateway.core.decoding import check_body, convert, decode
from gateway.core.messages import call_ids, check_messages
from gateway.errors import BadRequestError, ConfigError, ConflictError, GatewayError, TooLargeError
from gateway.session import layout, values
from gateway.session.manager import SessionManager
from gateway.session.records import (
    EXPORT_VERSION,
    PER_DOLLAR,
    Entry,
    SessionRecord,
    check_context,
    check_session_id,
    new_uid,
)
from gateway.session.session import Session
from gateway.session.views import in_zone
from gateway.store.base import Change, check_format

_MAX_DEPTH = 300
_PAGE = 500
_LINE = msgspec.json.Decoder(dict[str, Any])


class _Header(msgspec.Struct):
    format: Literal["toolway-session"]
    version: int
    session: SessionRecord
    usd_spent: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0
    writes: list[layout.Write] | msgspec.UnsetType = msgspec.UNSET
    """They say whose part is whose, should one of its users be erased."""
    unattributed: Annotated[int, msgspec.Meta(ge=0)] | msgspec.UnsetType = msgspec.UNSET
    """The last of the entries from an earlier format, whose users only the ledger knows."""


class _Parsed(msgspec.Struct):
    header: _Header
    entries: list[Entry] = []
    line_numbers: list[int] = []
    """Of the entries."""


async def export_session(session: Session, zone: ZoneInfo) -> AsyncIterator[bytes]:
    record = replace(session.record, response_id=msgspec.UNSET, created_at=session.record.created_at.astimezone(zone))
    spent, unattributed = await session.reader.store.get(session.home, layout.SPEND, layout.UNATTRIBUTED)
    writes = [write for write in await session.writes() if _is_part_of(record, write)]  # a turn may be adding more
    header = _Header("toolway-session", EXPORT_VERSION, record, int(spent or 0) / PER_DOLLAR, writes or msgspec.UNSET)
    if unattributed:
        header.unattributed = int(unattributed)
    yield msgspec.json.encode(header) + b"\n"
    after = 0
    while after < record.last_entry and (page := await session.reader.page(after, _PAGE)):
        after = page[-1].id
        shown = [in_zone(entry, zone) for entry in page if entry.id <= record.last_entry]
        yield msgspec.json.Encoder().encode_lines(shown)


async def import_sessions(
    sessions: SessionManager, data: bytes, *, key: str | None = None, limits: Limits | None = None
) -> list[str]:
    """Add the sessions of an export, under `key` or their own, and return their ids.

    The whole file is checked first, so a fault in it, or an id that is taken, adds nothing. With `limits`, each line
    must also be one that a server can read without keeping its other callers waiting.
    """
    parsed = await asyncio.to_thread(_parse, data, limits)
    records = [each.header.session for each in parsed]
    for record in records:
        record.key = key or record.key
    for (owner, session_id), count in Counter((record.key, record.session_id) for record in records).items():
        if count > 1:
            raise ConflictError(f"The export has the session {session_id!r} twice, so nothing was imported.")
        if await sessions.get_session(session_id, key=owner):
            raise ConflictError(f"The session {session_id!r} already exists, so nothing was imported.")
    for each in parsed:
        await _add(sessions, each.header, each.entries)
    return [record.session_id for record in records if not record.gone]


async def _add(sessions: SessionManager, header: _Header, entries: list[Entry]) -> None:
    record = replace(
        header.session, response_id=msgspec.UNSET, uid=new_uid(), stamp=new_uid(), last_entry=0, last_active=time.time()
    )
    store = sessions.store
    home = layout.home_of(record.key, record.session_id)
    async with store.lease(home):  # no turn may see half a tape
        session = await sessions.add(record)
        try:
            change = session.change()
            if header.usd_spent:
                change.put(layout.SPEND, b"%d" % round(header.usd_spent * PER_DOLLAR))
            if header.unattributed:
                change.put(layout.UNATTRIBUTED, b"%d" % header.unattributed)
            for write in header.writes or ():
                write.add_to(change)
            await store.commit(change)
            for done in range(0, len(entries), _PAGE):
                packed = await values.pack(entries[done : done + _PAGE])
                change = Change(home).expect(layout.STATE, layout.state_of(record))
                packed.add_to(change, record)
                longer = replace(record, last_entry=done + len(packed.rows))
                if not await store.commit(layout.put_state(change, longer)):
                    raise ConflictError(f"The session {record.session_id!r} was used while it was being imported.")
                record = longer
        except GatewayError:
            await session.refresh()
            await sessions.swap(session.record, record.marker())  # its files are not the import's to delete
            raise


def _parse(data: bytes, limits: Limits | None) -> list[_Parsed]:
    parsed: list[_Parsed] = []
    for number, line in enumerate(_lines(data), 1):
        if not line.strip():
            continue
        try:
            check_body(line, _MAX_DEPTH, limits.json_values if limits else None)
            fields = decode(line, _LINE)
            if "format" in fields or not parsed:
                latest = _Parsed(_header(fields))
                parsed.append(latest)
                if limits:
                    check_context(latest.header.session.context)
            else:
                latest.entries.append(_entry(fields, latest.entries))
                latest.line_numbers.append(number)
        except TooLargeError as error:
            problem = error.message.replace("The body", "It") + " `toolway sessions import` has no such limit."
            raise TooLargeError(f"Line {number} of the export: {problem}") from None
        except (BadRequestError, ConfigError) as error:
            problem = str(error).replace("The body", "It")
            raise BadRequestError(f"Line {number} of the export: {problem}", code="invalid_export") from None
    if not parsed:
        raise BadRequestError("The export is empty.", code="invalid_export")
    for each in parsed:
        record = each.header.session
        entries = each.entries
        for entry, problem in _out_of_order(entries):
            number = each.line_numbers[entry.id - 1]
            raise BadRequestError(f"Line {number} of the export: {problem}", code="invalid_export")
        if len(entries) != record.last_entry:
            problem = f"has {len(entries)} of the {record.last_entry} entries of the session {record.session_id!r}"
            raise BadRequestError(f"The export {problem}; it may have been cut short.", code="invalid_export")
    return parsed


def _lines(data: bytes) -> Iterator[bytes]:
    """One at a time, since splitting a whole large file would keep the interpreter from every other thread."""
    try:
        for line in io.TextIOWrapper(io.BytesIO(data), "utf-8-sig"):
            yield line.encode()
    except UnicodeDecodeError:
        raise BadRequestError("The export is not UTF-8 text; save it as UTF-8.") from None


def _header(fields: dict[str, Any]) -> _Header:
    if isinstance(version := fields.get("version"), int):
        check_format(version, "The session", EXPORT_VERSION)
    header = convert(fields, _Header)
    record = header.session
    check_session_id(record.session_id)
    _check_time(record.created_at)
    if not (0 <= record.tokens_spent <= 2**53 and 0 <= record.ttl <= 1e9):
        raise BadRequestError("session.tokens_spent or session.ttl is out of range.")
    writes = header.writes or []
    written = sum(write.last - write.after for write in writes)
    if written > record.last_entry or not all(_is_part_of(record, write) for write in writes):
        raise BadRequestError("writes names a user or an entry that the session does not have.")
    if header.version == 1 and record.last_entry and not record.user:
        header.unattributed = record.last_entry
    return header


def _is_part_of(record: SessionRecord, write: layout.Write) -> bool:
    return write.user in record.everybody and 0 <= write.after <= write.last <= record.last_entry


def _entry(fields: dict[str, Any], earlier: list[Entry]) -> Entry:
    entry = convert(fields, Entry)
    if entry.id != len(earlier) + 1:
        raise BadRequestError(f"id is {entry.id}, but the next entry is {len(earlier) + 1}.")
    parent = entry.parent_id
    if parent is not None and not (0 < parent < entry.id and earlier[parent - 1].kind == "message"):
        raise BadRequestError("parent_id is not an earlier message.")
    if entry.kind == "message" and not entry.message:
        raise BadRequestError("message is missing.")
    check_messages([message for message in (entry.message, entry.shown) if message])
    _check_time(entry.created_at)
    if entry.summary and not 0 <= entry.summary.start <= entry.summary.end < (parent or 0):
        raise BadRequestError("summary stands for messages that are not there.")
    return entry


def _out_of_order(entries: list[Entry]) -> Iterator[tuple[Entry, str]]:
    """A turn relies on each call on a tape having one result, straight after it, on every branch."""
    results: defaultdict[int | None, list[Entry]] = defaultdict(list)
    others: dict[int | None, Entry] = {}  # the first message after each entry that is no result
    for entry in entries:
        if entry.kind == "message" and entry.role == "tool":
            results[entry.parent_id].append(entry)
        elif entry.kind == "message":
            others.setdefault(entry.parent_id, entry)
    yield from ((entry, "message is the result of no waiting call.") for entry in results[None])
    for step in entries:
        if step.kind != "message" or step.role == "tool":
            continue
        calls = call_ids(step.message or {})
        waiting = Counter(calls)
        path: list[str] = []  # the ids that are answered between the step and the entry in hand
        unvisited = [(step, 0)]
        while unvisited:
            entry, earlier_results = unvisited.pop()
            while len(path) > earlier_results:
                waiting[path.pop()] += 1
            if entry.message and entry is not step:
                path.append(entry.message["tool_call_id"])
                waiting[path[-1]] -= 1
                if waiting[path[-1]] < 0:
                    yield entry, "message is the result of no waiting call."
            if len(path) < len(calls) and entry.id in others:
                yield others[entry.id], "message follows a call that has no result."
            unvisited += [(result, len(path)) for result in results[entry.id]]


def _check_time(moment: datetime) -> None:
    if not 1970 <= moment.year < 9999:
        raise BadRequestError("created_at is out of range.")
