"""Sessions as JSONL: a header line for each session, then a line for each of its entries."""

import time
from collections.abc import AsyncIterator
from typing import Any, Literal
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import replace

from gateway.errors import BadRequestError, ConfigError, ConflictError, GatewayError
from gateway.protocol.decoding import check_body, convert, decode
from gateway.protocol.messages import check_messages
from gateway.session.manager import SessionManager
from gateway.session.records import FORMAT_VERSION, Entry, SessionRecord, check_format, check_session_id, new_uid
from gateway.session.session import Session
from gateway.session.views import in_zone

_MAX_DEPTH = 300
_LINE = msgspec.json.Decoder(dict[str, Any])


class _Header(msgspec.Struct):
    format: Literal["toolway-session"]
    version: int
    session: SessionRecord


async def export_session(session: Session, zone: ZoneInfo) -> AsyncIterator[bytes]:
    record = replace(session.record, created_at=session.record.created_at.astimezone(zone))
    yield msgspec.json.encode(_Header("toolway-session", FORMAT_VERSION, record)) + b"\n"
    after = 0
    while after < record.last_entry and (page := await session.entries(after)):
        after = page[-1].id
        shown = [in_zone(entry, zone) for entry in page if entry.id <= record.last_entry]
        yield msgspec.json.Encoder().encode_lines(shown)


async def import_sessions(sessions: SessionManager, data: bytes, *, key: str | None = None) -> list[str]:
    """Add the sessions of an export, under `key` or their own, and return their ids.

    The whole file is checked first, so a fault in it, or an id that is taken, adds nothing.
    """
    parsed = [(replace(record, key=key or record.key), entries) for record, entries in _parse(data)]
    names = [(record.key, record.session_id) for record, _ in parsed]
    for index, (owner, session_id) in enumerate(names):
        if names.index((owner, session_id)) < index or await sessions.get_session(session_id, key=owner):
            raise ConflictError(f"The session {session_id!r} already exists, so nothing was imported.")
    for record, entries in parsed:
        record = replace(record, uid=new_uid(), stamp=new_uid(), last_entry=0, last_active=time.time())
        await sessions.add(record)
        try:
            await sessions.store.append(record, 0, [msgspec.json.encode(entry) for entry in entries], 0)
        except GatewayError:
            await sessions.store.swap(record, None)
            raise
    return [record.session_id for record, _ in parsed if not record.gone]


def _parse(data: bytes) -> list[tuple[SessionRecord, list[Entry]]]:
    parsed: list[tuple[SessionRecord, list[Entry]]] = []
    try:
        lines = data.decode("utf-8-sig").encode().splitlines()
    except UnicodeDecodeError:
        raise BadRequestError("The export is not UTF-8 text; save it as UTF-8.") from None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            check_body(line, _MAX_DEPTH)
            fields = decode(line, _LINE)
            if "format" in fields or not parsed:
                parsed.append((_record(fields), []))
            else:
                parsed[-1][1].append(_entry(fields, parsed[-1][1]))
        except (BadRequestError, ConfigError) as error:
            problem = str(error).replace("The body", "It")
            raise BadRequestError(f"Line {number} of the export: {problem}", code="invalid_export") from None
    if not parsed:
        raise BadRequestError("The export is empty.", code="invalid_export")
    for record, entries in parsed:
        if len(entries) != record.last_entry:
            problem = f"has {len(entries)} of the {record.last_entry} entries of the session {record.session_id!r}"
            raise BadRequestError(f"The export {problem}; it may have been cut short.", code="invalid_export")
    return parsed


def _record(fields: dict[str, Any]) -> SessionRecord:
    if isinstance(version := fields.get("version"), int):
        check_format(version, "The session")
    record = convert(fields, _Header).session
    check_session_id(record.session_id)
    if not (0 <= record.tokens_spent <= 2**53 and 0 <= record.ttl <= 1e9):
        raise BadRequestError("session.tokens_spent or session.ttl is out of range.")
    return record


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
    return entry
