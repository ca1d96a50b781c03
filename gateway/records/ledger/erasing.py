"""Taking a user out of the ledger. Their rows keep their sums and outcomes, under a pseudonym and with no words.

The table `erasures` says up to when a user was erased, so that a row which is still on its way is treated alike. It
knows them only by a digest, and after an hour no longer has their pseudonym.
"""

import hashlib
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from gateway.core.encoding import json_text
from gateway.records.ledger import schema
from gateway.records.ledger.database import Database, Statement, placeholders
from gateway.records.ledger.rows import AuditEvent, CallRow, RequestRecord

Row = TypeVar("Row", RequestRecord, AuditEvent)

PSEUDONYM_SECONDS = 3600

_PSEUDONYM = re.compile(r"erased-[0-9a-f]{16}")
_ROWS_AT_ONCE = 100
_NOTE = """INSERT INTO erasures VALUES (?, ?, ?) ON CONFLICT (digest) DO UPDATE SET
    pseudonym = coalesce(erasures.pseudonym, excluded.pseudonym),
    position = CASE WHEN excluded.position > erasures.position THEN excluded.position ELSE erasures.position END"""


class Erasure(NamedTuple):
    position: int
    """Rows that began up to here are affected."""
    pseudonym: str


Erasures = Mapping[str, Erasure]
"""By the users' digests."""


def digest_of(key: str, user: str) -> str:
    """The upgrade from format 1 works it out in SQL too."""
    return hashlib.sha256(f"{key}\x01{user}".encode()).hexdigest()


def new_pseudonym() -> str:
    return f"erased-{os.urandom(8).hex()}"


def people_in(rows: Iterable[RequestRecord | AuditEvent]) -> set[tuple[str, str]]:
    """The keys and names of those who asked and those who decided."""
    people = set()
    for row in rows:
        if row.user:
            people.add((key_of_user(row), row.user))
        for call in row.tool_calls if isinstance(row, RequestRecord) else [row]:
            if call.approver_key and call.approver:
                people.add((call.approver_key, call.approver))
    return {person for person in people if not _PSEUDONYM.fullmatch(person[1])}


def key_of_user(row: RequestRecord | AuditEvent) -> str:
    if isinstance(row, AuditEvent) and row.user_key:
        return row.user_key
    return row.key or ""


# One row


def scrubbed(row: Row, erasures: Erasures) -> Row:
    """As it is to be stored."""
    position = schema.position_of(row.created_at)

    def pseudonym_of(key: str | None, user: str | None) -> str | None:
        erased = erasures.get(digest_of(key, user)) if key and user else None
        return erased.pseudonym if erased and position <= erased.position else None

    def decided(call: CallRow) -> CallRow:
        pseudonym = pseudonym_of(call.approver_key, call.approver)
        if pseudonym is None:
            return call
        message = None if call.outcome == "refused" else call.message  # it quotes the reason
        return replace(call, approver=pseudonym, reason=None, message=message)

    asker = pseudonym_of(key_of_user(row), row.user)
    if isinstance(row, AuditEvent):
        row = decided(row)
        return _event_without_words(row, asker) if asker else row
    row = replace(row, tool_calls=[decided(call) for call in row.tool_calls])
    return _request_without_words(row, asker) if asker else row


def _request_without_words(row: RequestRecord, pseudonym: str) -> RequestRecord:
    model_calls = [replace(call, message=None, prompt=None, answer=None) for call in row.model_calls]
    tool_calls = [replace(call, arguments=None, message=None, reason=None) for call in row.tool_calls]
    return replace(row, user=pseudonym, session_id=None, message=None, model_calls=model_calls, tool_calls=tool_calls)


def _event_without_words(event: AuditEvent, pseudonym: str) -> AuditEvent:
    action = None
    if event.action and event.kind in ("admin", "deletion"):  # the rest of a path has names and ids
        action = "/".join(event.action.split("/")[:3])
    return replace(event, user=pseudonym, session_id=None, action=action, arguments=None, message=None, reason=None)


# The database


async def erasures_since(database: Database, position: int) -> dict[str, Erasure]:
    rows = await database.read("SELECT digest, position, pseudonym FROM erasures WHERE position >= ?", [position])
    return {digest: Erasure(until, pseudonym or new_pseudonym()) for digest, until, pseudonym in rows}


async def is_erased(database: Database, digest: str, position: int) -> bool:
    return bool(await database.read("SELECT 1 FROM erasures WHERE digest = ? AND position >= ?", [digest, position]))


async def erase(database: Database, digest: str, position: int) -> str:
    """Returns the pseudonym. Any number of processes may do this at once, or again."""
    note = Statement(_NOTE, [digest, position, new_pseudonym()])
    await database.write([note])
    [(pseudonym,)] = await database.read("SELECT pseudonym FROM erasures WHERE digest = ?", [digest])
    erasures = {digest: Erasure(position, pseudonym)}
    last = []
    for key, user in await database.read("SELECT key, user_id FROM users WHERE digest = ?", [digest]):
        async for requests in rows_of(database, "requests", "user_id", user, key):
            await _scrub_requests(database, requests, erasures)
        async for events in rows_of(database, "events", "user_id", user, None):
            await _scrub_events(database, events, erasures, user)
        async for events in rows_of(database, "events", "approver", user, None):
            await _scrub_requests(database, await _requests_around(database, events), erasures)
            await _scrub_events(database, events, erasures)
        last = [*_moving_totals(key, user, pseudonym), Statement("DELETE FROM users WHERE digest = ?", [digest])]
    await database.write([note, *last], erases=True)  # the note's lock keeps two processes apart
    await database.scrub()
    return str(pseudonym)


async def drop_prompts(database: Database, key: str, session_id: str) -> None:
    """Those of a shared session hold what all of its users said."""
    sql = "UPDATE requests SET record = ? WHERE position = ? AND record = ?"
    async for page in rows_of(database, "requests", "session_id", session_id, key):
        statements = []
        for stored in page:
            row = msgspec.json.decode(stored.record, type=RequestRecord)
            if any(call.prompt for call in row.model_calls):
                row.model_calls = [replace(call, prompt=None) for call in row.model_calls]
                statements.append(Statement(sql, [json_text(row), *stored]))
        await database.write(statements)


class Stored(NamedTuple):
    position: int
    record: str


async def rows_of(
    database: Database, table: str, column: str, name: str, key: str | None
) -> AsyncIterator[list[Stored]]:
    """Page after page, the oldest first."""
    source = f"{table} {database.through(f'{table}_{column}')}"
    of_key = "" if key is None else "AND key = ?"
    sql = f"SELECT position, record FROM {source} WHERE {column} = ? AND position > ? {of_key} ORDER BY 1 LIMIT ?"
    after = -1
    while page := await database.read(sql, [name, after, *([] if key is None else [key]), _ROWS_AT_ONCE]):
        yield [Stored(*row) for row in page]
        after = page[-1][0]


async def _scrub_requests(database: Database, page: list[Stored], erasures: Erasures) -> None:
    sql = "UPDATE requests SET user_id = ?, session_id = ?, record = ? WHERE position = ? AND record = ?"
    statements = []
    for stored in page:
        row = scrubbed(msgspec.json.decode(stored.record, type=RequestRecord), erasures)
        statements.append(Statement(sql, [row.user, row.session_id, json_text(row), *stored]))
    await database.write(statements)


async def _scrub_events(database: Database, page: list[Stored], erasures: Erasures, user: str | None = None) -> None:
    """`user` is their column's. In format 1, the record of a change to a user's credentials does not have it."""
    sql = "UPDATE events SET user_id = ?, session_id = ?, approver = ?, record = ? WHERE position = ? AND record = ?"
    statements = []
    for stored in page:
        event = msgspec.json.decode(stored.record, type=AuditEvent)
        event.user = user or event.user
        row = scrubbed(event, erasures)
        if row == event:  # of another key's user of that name
            continue
        values = [row.user, row.session_id, row.approver, json_text(row), *stored]
        statements.append(Statement(sql, values))
    await database.write(statements)


async def _requests_around(database: Database, events: list[Stored]) -> list[Stored]:
    """A request's record repeats who decided its calls."""
    ids = {msgspec.json.decode(stored.record, type=AuditEvent).request_id or "" for stored in events}
    sql = f"SELECT position, record FROM requests WHERE id IN ({placeholders(len(ids))})"
    return [Stored(*row) for row in await database.read(sql, sorted(ids))]


def _moving_totals(key: str, user: str, pseudonym: str) -> list[Statement]:
    """The pseudonym may have rows already. Renaming first locks the rows, so that no sum is lost or counted twice."""
    moving = new_pseudonym()
    theirs = "user_id <> '' AND user_id = ? AND key = ?"
    columns = [name.replace("user_id", "CAST(? AS TEXT)") for name in (*schema.TOTAL_LABELS, *schema.TOTAL_SUMS)]
    adding = schema.adding("totals", schema.TOTAL_LABELS, schema.TOTAL_SUMS)
    return [
        Statement(f"UPDATE totals SET user_id = ? WHERE {theirs}", [moving, user, key]),
        Statement(
            f"INSERT INTO totals SELECT {', '.join(columns)} FROM totals WHERE {theirs} {adding}",
            [pseudonym, moving, key],
        ),
        Statement(f"DELETE FROM totals WHERE {theirs}", [moving, key]),
    ]
