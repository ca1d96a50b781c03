"""A key's named users. An admin reaches another key's with `?key=NAME`, and the issuer's with `?key=identity`."""

import re
from asyncio import to_thread
from typing import Annotated
from urllib.parse import unquote

from litestar import Router, delete, get
from litestar.params import FromPath, FromQuery, QueryParameter
from litestar.response import Stream
from msgspec import Struct

from gateway.api.files import chunks_of, spare_file
from gateway.api.request import ApiRequest
from gateway.core.ask import first_user
from gateway.errors import BadRequestError, ForbiddenError
from gateway.runs import users
from gateway.runs.users import Erased

Key = Annotated[str | None, QueryParameter(description="For an admin: whose users. `identity` is the issuer's people.")]
Limit = Annotated[int, QueryParameter(ge=1, le=10_000)]

_RAW_USER = re.compile(rb"/api/users/([^/?]+)")


class UserView(Struct):
    user: str
    """As their requests named them."""
    key: str
    """The key whose user they are."""


class UserList(Struct):
    users: list[UserView]
    """One page, in order of name."""
    next: str | None
    """Pass it as `after` for the next page."""


@get("/")
async def list_users(request: ApiRequest, key: Key = None, after: FromQuery[str] = "", limit: Limit = 100) -> UserList:
    """The users of whom the gateway has had anything since they were last erased."""
    key = _key_name(request, key)
    own = request.principal.key
    if own.user and key == own.name and not request.principal.admin:
        return UserList([UserView(own.user, key)] if own.user > after else [], None)
    names = await users.list_users(request.services.engine, key, after, limit + 1)
    page = [UserView(name, key) for name in names[:limit]]
    return UserList(page, page[-1].user if len(names) > limit else None)


@get("/{user:str}/export", media_type="application/zip")
async def export_user(request: ApiRequest, user: FromPath[str], key: Key = None) -> Stream:
    """A zip of the user's conversations, files and ledger rows, with no secrets."""
    key, user = _whose(request, key, user)
    file = await to_thread(spare_file, request.services.sessions.workspaces)
    try:
        await users.export_user(request.services.engine, key, user, file)
    except BaseException:
        file.close()
        raise
    size = file.tell()
    file.seek(0)
    headers = {
        "content-length": str(size),
        "content-disposition": 'attachment; filename="user.zip"',
        "cache-control": "no-store",
    }
    return Stream(chunks_of(file, size), media_type="application/zip", headers=headers)


@delete("/{user:str}", status_code=200)
async def erase_user(request: ApiRequest, user: FromPath[str], key: Key = None) -> Erased:
    """Stop the user's runs, and erase all that is theirs. It can be repeated, also for a user who is not known.

    The ledger keeps its sums and who approved what, under a pseudonym and with no arguments.
    """
    key, user = _whose(request, key, user)
    principal = request.principal
    if not principal.admin and (principal.auditor or (principal.approver and principal.key.user)):
        raise ForbiddenError("An erasure changes the audit trail, so an auditor or an approver has to ask an admin.")
    erased = await request.services.erasures.erase(key, user, in_every_key=principal.admin)
    request.activity.change = {"key": key, "pseudonym": erased.pseudonym}
    if request.activity.user == user:
        request.activity.user = erased.pseudonym
    return erased


def user_in_path(request: ApiRequest, user: str) -> str:
    """The server's reading puts one mark for any bad byte, so it could be another user."""
    raw = _RAW_USER.search(request.scope["raw_path"])
    try:
        return unquote(raw[1], errors="strict") if raw else user
    except UnicodeError:
        raise BadRequestError("The user must be percent-encoded UTF-8.", param="user") from None


def _key_name(request: ApiRequest, asked: str | None) -> str:
    """A key that has been deleted may still have users."""
    principal = request.principal
    principal.require_key()
    if not asked or asked == principal.key.name:
        return principal.key.name
    principal.require_admin()
    return asked


def _whose(request: ApiRequest, asked: str | None, user: str) -> tuple[str, str]:
    key = _key_name(request, asked)
    user = user_in_path(request, user)
    if first_user(user) is None:
        raise BadRequestError("The user's name is blank.", param="user")
    if not request.principal.admin:
        request.principal.require_own_user(user)
    return key, user


router = Router("/api/users", route_handlers=[list_users, export_user, erase_user], tags=["users"])
