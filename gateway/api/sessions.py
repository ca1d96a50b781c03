"""Sessions: their settings, permissions and tapes.

An admin reaches another key's with `?key=NAME`, and a person's with `?key=identity&user=NAME`.
"""

from bisect import bisect_right
from contextlib import aclosing
from typing import Annotated

import msgspec
from litestar import Router, delete, get, post, put
from litestar.di import NamedDependency, Provide
from litestar.params import FromPath, FromQuery, PathParameter, QueryParameter
from litestar.response import Stream
from msgspec import Struct

from gateway.api.request import ApiRequest
from gateway.config import PEOPLE_KEY
from gateway.core.ask import first_user
from gateway.core.options import Patterns
from gateway.errors import BadRequestError
from gateway.identity import Principal
from gateway.session import Entry, Session, SessionSpec
from gateway.session.transfer import export_session, import_sessions
from gateway.session.views import SessionView, as_the_client_saw, in_zone
from gateway.store.users import key_of

Account = NamedDependency[str]
Id = FromPath[str]
PersonName = Annotated[str | None, QueryParameter(description="With `key=identity`: the person who owns the sessions.")]
ToolName = Annotated[str, PathParameter(description="A tool's name, or a glob.")]
Limit = Annotated[int, QueryParameter(ge=1, le=10_000)]

_LIST_BYTES = 8 << 20


class SessionList(Struct):
    sessions: list[SessionView]
    """One page, in order of id."""
    next: str | None
    """Pass it as `after` for the next page."""


class EntryList(Struct):
    entries: list[Entry]
    """One page of the tape, oldest first."""
    next: int | None
    """Pass it as `after` for the next page."""


class AllowedTools(Struct, forbid_unknown_fields=True):
    allowed_tools: Patterns | None
    """Names or globs, in place of the present list. Null allows every tool, and clears the denials too."""


class Deleted(Struct):
    session_id: str
    """The session's id."""
    deleted: bool = True
    """Always true."""


class Imported(Struct):
    imported: list[str]
    """The ids of the sessions that were added."""


async def whose(request: ApiRequest, key: FromQuery[str | None] = None, user: PersonName = None) -> str:
    """The account whose sessions the request is about."""
    if user is not None and key != PEOPLE_KEY:
        raise BadRequestError(f"user names a person, and goes with key={PEOPLE_KEY}.", param="user")
    return request.services.access.account(request.principal, key, user)


WHOSE = {"account": Provide(whose)}


@post("/", status_code=200, body=SessionSpec)
async def create_session(request: ApiRequest, account: Account) -> SessionView:
    """Create a session, and return it with its token. An id that is in use answers 409."""
    access = request.services.access
    spec = msgspec.structs.asdict(await request.parse(SessionSpec))
    request.principal.require_key()
    owner = access.key_of(account, request.principal)
    Principal.of(owner).require_own_user(first_user(spec["user"]))
    spec["user"] = owner.user or spec["user"]
    session = await request.services.sessions.create_session(key=owner.account, **spec)
    access.sign(session, request.principal)
    if session.writer:
        await session.touch()
    return _view(request, session, token=await access.issue_token(session, request.principal))


@get("/")
async def list_sessions(
    request: ApiRequest,
    key: FromQuery[str | None] = None,
    user: Annotated[str | None, QueryParameter(description="Only those that this user has a part in.")] = None,
    after: FromQuery[str] = "",
    limit: Limit = 100,
) -> SessionList:
    """The key's sessions, in order of id. A page ends early if their settings are large."""
    manager = request.services.sessions
    owner = request.services.access.account(request.principal, key, user)
    request.principal.require_key()
    if user is None:
        listed = manager.list_sessions(key=owner, after=(owner, after))
    else:
        if not request.principal.admin:
            request.principal.require_own_user(user)
        listed = manager.list_sessions_of(user, key=key_of(owner), after=after)
    page: list[SessionView] = []
    size = 0
    async with aclosing(listed) as sessions:
        async for session in sessions:
            if len(page) == limit or size > _LIST_BYTES:
                return SessionList(page, page[-1].session_id)
            page.append(_view(request, session))
            size += len(msgspec.json.encode(page[-1]))
    return SessionList(page, None)


@get("/{session_id:str}")
async def read_session(request: ApiRequest, session_id: Id, account: Account) -> SessionView:
    """A session's settings and spend."""
    request.principal.require_unpinned()
    return _view(request, await find_session(request, session_id, account))


@delete("/{session_id:str}", status_code=200)
async def delete_session(request: ApiRequest, session_id: Id, account: Account) -> Deleted:
    """Delete a session, with its tape, files and cached results."""
    session = await _owned(request, session_id, account)
    await request.services.runs.delete_session(session)
    return Deleted(session_id)


@post("/{session_id:str}/token", status_code=200)
async def replace_token(request: ApiRequest, session_id: Id, account: Account) -> SessionView:
    """Make a new token. The old one stops working."""
    session = await _owned(request, session_id, account)
    return _view(request, session, token=await request.services.access.issue_token(session, request.principal))


@get("/{session_id:str}/entries")
async def list_entries(
    request: ApiRequest,
    session_id: Id,
    account: Account,
    after: Annotated[int, QueryParameter(ge=0, le=2**53)] = 0,
    limit: Limit = 1000,
) -> EntryList:
    """The tape, old branches included. The token of a session that pins a model gets only the visible conversation."""
    session = await find_session(request, session_id, account)
    if request.principal.pinned:
        entries, last = await _visible(session, after, limit)
    else:
        entries = await session.reader.page(after, limit)
        last = session.record.last_entry
    page = [in_zone(entry, request.services.sessions.zone) for entry in entries]
    if page and page[-1].id < last:
        return EntryList(page, page[-1].id)
    return EntryList(page, None)


async def _visible(session: Session, after: int, limit: int) -> tuple[list[Entry], int]:
    """A page of the conversation as the client saw it, and the id at which that conversation ends."""
    seen = (await session.tape()).seen
    start = bisect_right(seen, after, key=lambda entry: entry.id)
    page = await session.reader.page_of(seen[start : start + limit])
    return list(map(as_the_client_saw, page)), seen[-1].id if seen else 0


@put("/{session_id:str}/tools", body=AllowedTools)
async def set_allowed_tools(request: ApiRequest, session_id: Id, account: Account) -> SessionView:
    """Replace the tools that this session may call. Null lifts the restriction, and every denial."""
    session = await _owned(request, session_id, account)
    asked = await request.parse(AllowedTools)
    await session.set_allowed_tools(asked.allowed_tools)
    return _view(request, session)


@put("/{session_id:str}/tools/{name:str}")
async def allow_tool(request: ApiRequest, session_id: Id, name: ToolName, account: Account) -> SessionView:
    """Lift the denial of a tool, and add it to the allowed list if there is one."""
    session = await _owned(request, session_id, account)
    await session.allow_tool(name)
    return _view(request, session)


@delete("/{session_id:str}/tools/{name:str}", status_code=200)
async def disallow_tool(request: ApiRequest, session_id: Id, name: ToolName, account: Account) -> SessionView:
    """Deny a tool, from its very next call."""
    session = await _owned(request, session_id, account)
    await session.disallow_tool(name)
    return _view(request, session)


@get("/{session_id:str}/export", media_type="application/x-ndjson")
async def export(request: ApiRequest, session_id: Id, account: Account) -> Stream:
    """The session and its whole tape, as JSONL."""
    session = await _owned(request, session_id, account)
    lines = export_session(session, request.services.sessions.zone)
    headers = {"content-disposition": 'attachment; filename="session.jsonl"'}
    return Stream(lines, media_type="application/x-ndjson", headers=headers)


@post("/api/session-imports", status_code=200)
async def import_export(request: ApiRequest, account: Account) -> Imported:
    """Add the sessions of a JSONL export to the key's. A fault in it, or an id that is in use, adds nothing."""
    services = request.services
    request.principal.require_key()
    owner = services.access.key_of(account, request.principal).account
    data = await request.read(upload=True)
    return Imported(await import_sessions(services.sessions, data, key=owner, limits=services.config.limits))


async def find_session(request: ApiRequest, session_id: str, account: str) -> Session:
    return await request.services.access.session(request.principal, session_id, account)


async def _owned(request: ApiRequest, session_id: str, account: str) -> Session:
    request.principal.require_key()
    return await find_session(request, session_id, account)


def _view(request: ApiRequest, session: Session, token: str | None = None) -> SessionView:
    view = SessionView.of(session.record, request.services.sessions.zone)
    view.key = key_of(view.key)
    if token:
        view.token = token
    if request.principal.proof == "token":  # the context is for tools, and may hold what a browser should not
        view.context = None
    return view


_SETTINGS = [create_session, list_sessions, read_session, delete_session, replace_token]
_CONTENTS = [list_entries, export, set_allowed_tools, allow_tool, disallow_tool]
router = Router(
    "/",
    route_handlers=[Router("/api/sessions", route_handlers=_SETTINGS + _CONTENTS), import_export],
    dependencies=WHOSE,
    tags=["sessions"],
)
