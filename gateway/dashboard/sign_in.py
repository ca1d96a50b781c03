"""Signing in and out, and the page that any failure becomes."""

import math
import re
from contextlib import aclosing
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote

from litestar import Response, get, post

from gateway.api.failures import as_gateway_error
from gateway.api.request import ApiRequest, url_as_named
from gateway.config import PEOPLE_KEY
from gateway.dashboard import PREFIX
from gateway.dashboard.access import (
    COOKIE,
    LIFETIME_SECONDS,
    new_persons_ticket,
    new_ticket,
    require_same_origin,
    revoke,
)
from gateway.dashboard.menu import first_place, menu_of
from gateway.dashboard.rendering import home, render
from gateway.errors import AuthenticationError, NotFoundError, TooLargeError
from gateway.identity import Principal

if TYPE_CHECKING:
    from gateway.identity.code_flow import CodeFlow

CALLBACK = "/dashboard/callback"

_FLOW_COOKIE = "toolway_sign_in"
_FLOW_SECONDS = 900
_FORM_BYTES = 16 * 1024
_PLACE = re.compile(r"(/[a-z][a-z-]*)*(\?[\w%=&+.~*-]*)?", re.ASCII)


@post("/sign-in")
async def sign_in(request: ApiRequest) -> Response[str]:
    require_same_origin(request.plain_headers)
    access = request.services.access
    key = await access.find_key((await _form(request)).get("key", "").strip())
    if key is None:
        raise AuthenticationError("That key is not valid.", headers={"www-authenticate": "Bearer"})
    request.activity.key = key.name
    place = _landing(request, Principal.of(key), request.query_params.get("next", ""))
    ticket = await new_ticket(key, access.keyring, request.services.store)
    return redirect(home(request) + place, cookie_for(request, COOKIE, ticket, LIFETIME_SECONDS))


@get("/authorize")
async def go_to_issuer(request: ApiRequest) -> Response[str]:
    flow = _flow(request)
    kept = f"{flow.secret}.{quote(request.query_params.get('next', ''), safe='')}"
    return redirect(await flow.begin(), cookie_for(request, _FLOW_COOKIE, kept, _FLOW_SECONDS))


@get("/callback")
async def return_from_issuer(request: ApiRequest) -> Response[str]:
    from gateway.identity.code_flow import refused

    services = request.services
    query = request.query_params
    secret, _, wanted = request.cookies.get(_FLOW_COOKIE, "").partition(".")
    flow = _flow(request, secret)
    if not flow.is_answered_by(query.get("state", "")):
        raise AuthenticationError("That sign-in was not begun in this browser, or took too long. Try again.")
    if "code" not in query:
        raise refused(query.get("error", "no code"))
    claims = await flow.finish(query["code"])
    request.activity.key = PEOPLE_KEY
    request.activity.user = claims.user
    person = services.access.keyring.require_person(claims.user, claims.groups)
    place = _landing(request, Principal.of(person), wanted)
    assert services.config.identity
    seconds = services.config.identity.dashboard_seconds
    ticket = await new_persons_ticket(person, seconds, services.store)
    return redirect(home(request) + place, cookie_for(request, COOKIE, ticket, seconds))


@get("/sign-in")
async def revisit_sign_in(request: ApiRequest) -> Response[str]:
    return redirect(home(request))


@post("/sign-out")
async def sign_out(request: ApiRequest) -> Response[str]:
    require_same_origin(request.plain_headers)
    await revoke(request.cookies.get(COOKIE, ""), request.services.access.keyring, request.services.store)
    return redirect(home(request), cookie_for(request, COOKIE, "", 0))


def failure_page(request: Any, error: Exception) -> Response[str]:
    failure = as_gateway_error(error)
    menu = menu_of(request, request.scope.get("auth"))
    if failure.status == 403 and menu and request.scope["path"] == "/dashboard":  # the first page is an admin's
        return redirect(home(request) + menu[0].place)
    request.activity.fail(failure)
    if failure.status in (401, 403) or failure.code == "issuer_unavailable":
        problem = None if failure.code == "signed_out" else failure.message
        identity = request.services.config.identity
        issuer = identity.issuer if identity and identity.client_id else None
        response = render(request, "sign_in.html", problem=problem, next=_next(request), issuer=issuer)
    else:
        response = render(request, "failure.html", failure=failure)
    response.status_code = failure.status
    response.headers.update({name: value for name, value in failure.headers.items() if name != "content-type"})
    return response


def _next(request: ApiRequest) -> str:
    """Where the browser was going, from /dashboard on."""
    if request.method == "POST" or request.scope["path"] in ("/dashboard/authorize", CALLBACK):
        return str(request.query_params.get("next", ""))
    query = request.scope["query_string"].decode("latin-1")
    return request.scope["path"].removeprefix("/dashboard") + (f"?{query}" if query else "")


def _landing(request: ApiRequest, principal: Principal, wanted: str) -> str:
    """Where a sign-in leads. Somebody who has no page is refused."""
    first = first_place(request, principal)
    return wanted if wanted and _PLACE.fullmatch(wanted) else first


def _flow(request: ApiRequest, secret: str | None = None) -> "CodeFlow":
    issuer = request.services.access.issuer
    if issuer is None or issuer.settings.client_id is None:
        raise NotFoundError("People cannot sign in here. Set identity.client_id.")
    from gateway.identity.code_flow import CodeFlow

    return CodeFlow(issuer, own_address(request) + CALLBACK, secret)


def own_address(request: ApiRequest) -> str:
    """The gateway's URL, for a browser to come back to."""
    scope: Any = request.scope
    base = request.services.config.public_url or url_as_named(request.plain_headers, scope["scheme"], scope[PREFIX])
    return base.rstrip("/")


async def _form(request: ApiRequest) -> dict[str, str]:
    """Anybody may send this, so it has a small limit of its own."""
    body = b""
    async with aclosing(request.chunks()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > _FORM_BYTES:
                raise TooLargeError(f"The sign-in form is larger than {_FORM_BYTES} bytes.")
    return dict(parse_qsl(body.decode(errors="replace")))


def cookie_for(request: ApiRequest, name: str, value: str, seconds: float) -> str:
    """With no Path, the cookie's is the folder of this request: /dashboard, under whatever prefix the browser sees."""
    cookie = f"{name}={value}; Max-Age={math.ceil(seconds)}; HttpOnly; SameSite=Lax"
    headers = request.plain_headers
    schemes = (request.scope["scheme"], headers.get("x-forwarded-proto", ""), headers.get("origin", ""))
    if any(scheme.startswith("https") for scheme in schemes):
        cookie += "; Secure"
    return cookie


def redirect(location: str, cookie: str | None = None) -> Response[str]:
    headers = {"location": location}
    if cookie:
        headers |= {"set-cookie": cookie, "cache-control": "no-store"}
    return Response("", status_code=303, headers=headers)
