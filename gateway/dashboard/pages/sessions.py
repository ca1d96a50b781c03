"""Finding a session, and one session's timeline and permissions."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field
from time import monotonic
from typing import Annotated

from litestar import Response, get
from litestar.params import FromQuery, QueryParameter

from gateway.api.request import ApiRequest
from gateway.api.services import Services
from gateway.common.patterns import is_glob, matches
from gateway.core.messages import attachments_of, text_of
from gateway.dashboard.rendering import page
from gateway.dashboard.timeline import timeline
from gateway.errors import NotFoundError
from gateway.session import Entry, Session, SessionManager

_SHOWN = 50
_SCANNED = 10_000
_SEARCH_SECONDS = 3
_TIMELINE = 200

Position = Annotated[int, QueryParameter(ge=0, le=2**53)]


@dataclass
class FoundSessions:
    sessions: list[Session] = field(default_factory=list)
    """Most recently active first."""
    rest: Session | None = None
    """Where the scan stopped, if there are more sessions than it reads."""
    unread: int = 0
    """Sessions whose messages there was no time to search."""


@get("/sessions")
async def sessions_page(
    request: ApiRequest,
    q: FromQuery[str] = "",
    skip: Position = 0,
    after_key: FromQuery[str] = "",
    after_id: FromQuery[str] = "",
) -> Response[str]:
    found = await _scan(request.services.sessions, (after_key, after_id) if after_key else None)
    if words := set(q.casefold().split()):
        await _narrow(found, words, skip + _SHOWN + 1)
    rows = [(session.record, await _opening(session)) for session in found.sessions[skip : skip + _SHOWN]]
    place = {"q": q, "after_key": after_key, "after_id": after_id}
    older = skip + _SHOWN if len(found.sessions) > skip + _SHOWN else None
    return await page(request, "sessions.html", rows=rows, found=found, place=place, older=older, q=q.strip())


@get("/session")
async def session_page(
    request: ApiRequest, key: FromQuery[str], id: FromQuery[str], before: Position = 0
) -> Response[str]:
    session = await request.services.sessions.get_session(id, key=key)
    if session is None:
        raise NotFoundError(f"The session {id!r} is gone. It was deleted or has expired, if it ever existed.")
    record = session.record
    tape = await session.tape()
    last = min(before - 1, record.last_entry) if before else record.last_entry
    start = max(last - _TIMELINE, 0)
    entries = await session.reader.timeline(start, last - start) if last else []
    return await page(
        request,
        "session.html",
        record=record,
        moments=await timeline(request.services.ledger, record, entries),
        earlier=start + 1 if start else None,
        branch={entry.id for entry in tape.branch},
        switches=_switches(request.services, session),
        text_of=text_of,
        attachments_of=attachments_of,
    )


def _switches(services: Services, session: Session) -> list[tuple[str, bool, str | None]]:
    """Each tool, whether the session can call it, and why that cannot be switched, if it cannot."""
    record = session.record
    owner = services.access.keyring.named(record.key)
    agent = services.engine.agents.get(record.model or "")
    denied_globs = [pattern for pattern in record.denied_tools if is_glob(pattern)]
    switches: list[tuple[str, bool, str | None]] = []
    for name in sorted(listing.name for listing in services.registry):
        if owner and not matches(owner.tools, name):
            switches.append((name, False, "The key may not use it"))
        elif agent and not matches(agent.tools, name):
            switches.append((name, False, f"The agent {record.model} does not have it"))
        else:
            switches.append((name, session.permits(name), "Denied by a glob" if matches(denied_globs, name) else None))
    return switches


async def _scan(manager: SessionManager, after: tuple[str, str] | None) -> FoundSessions:
    """Stores list by id, so the order of activity has to be found by reading them."""
    found = FoundSessions()
    async with aclosing(manager.list_sessions(key=None, after=after)) as sessions:
        async for session in sessions:
            if len(found.sessions) == _SCANNED:
                found.rest = found.sessions[-1]
                break
            found.sessions.append(session)
    found.sessions.sort(key=lambda session: -session.record.last_active)
    return found


async def _narrow(found: FoundSessions, words: set[str], enough: int) -> None:
    """Keep the sessions that have each of the words somewhere: in a name or, while time lasts, on the tape."""
    candidates = found.sessions
    found.sessions = []
    deadline = monotonic() + _SEARCH_SECONDS
    for session in candidates:
        record = session.record
        missing = _not_in(f"{record.session_id} {record.key} {record.user or ''} {record.model or ''}", words)
        if missing and monotonic() > deadline:
            found.unread += 1
        elif not missing or await _mentions(session, missing, deadline):
            found.sessions.append(session)
        if len(found.sessions) == enough:
            return


async def _mentions(session: Session, words: set[str], deadline: float) -> bool:
    after = 0
    while after < session.record.last_entry and monotonic() < deadline:
        entries = await session.reader.page(after, _TIMELINE)
        if not entries:
            break
        words = _not_in(" ".join(map(_searchable, entries)), words)
        if not words:
            return True
        after = entries[-1].id
        await asyncio.sleep(0)  # a store in memory never yields
    return False


def _not_in(text: str, words: set[str]) -> set[str]:
    text = text.casefold()
    return {word for word in words if word not in text}


def _searchable(entry: Entry) -> str:
    """Its text, and the names and arguments of its calls, whoever ran them."""
    calls = [each.get("function") for each in (entry.message or {}).get("tool_calls") or ()]
    parts = [_text(entry), *(f"{each.get('name')} {each.get('arguments')}" for each in calls if each)]
    if entry.call:
        parts += [entry.call.tool_name, str(entry.call.arguments)]
    return " ".join(parts)


async def _opening(session: Session) -> str:
    return next((_text(entry) for entry in await session.reader.page(0, 4) if entry.role == "user"), "")


def _text(entry: Entry) -> str:
    return text_of(entry.message) if entry.message else ""
