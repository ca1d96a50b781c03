"""Signing in and out, and the page that any failure becomes."""

import re
from contextlib import aclosing
from typing import Any
from urllib.parse import parse_qsl

from litestar import Response, get, post

from gateway.api.failures import as_gateway_error
from gateway.api.request import ApiRequest
from gateway.dashboard.access import COOKIE, LIFETIME_SECONDS, new_ticket, require_same_origin, revoke
from gateway.dashboard.rendering import home, render
from gateway.errors import AuthenticationError, TooLargeError
from gateway.identity import Principal

_FORM_BYTES = 16 * 1024
_PLACE = re.compile(r"(/[a-z]+)?(\?[\w%=&+.~*-]*)?", re.ASCII)


@post("/sign-in")
async def sign_in(request: ApiRequest) -> Response[str]:
    require_same_origin(request.plain_headers)
    access = request.services.access
    key = await access.find_key((await _form(request)).get("key", "").strip())
    if key is None:
        raise AuthenticationError("That key is not valid.", headers={"www-authenticate": "Bearer"})
    request.activity.key = key.name
    Principal(key).require_admin()
    place = request.query_params.get("next", "")
    ticket = await new_ticket(key, access.keyring, request.services.store)
    return _redirect(request, place if _PLACE.fullmatch(place) else "", ticket)


@get("/sign-in")
async def revisit_sign_in(request: ApiRequest) -> Response[str]:
    return Response("", status_code=303, headers={"location": home(request)})


@post("/sign-out")
async def sign_out(request: ApiRequest) -> Response[str]:
    require_same_origin(request.plain_headers)
    await revoke(request.cookies.get(COOKIE, ""), request.services.access.keyring, request.services.store)
    return _redirect(request, "", "")


def failure_page(request: Any, error: Exception) -> Response[str]:
    failure = as_gateway_error(error)
    request.activity.fail(failure)
    if failure.status in (401, 403):
        problem = None if failure.code == "signed_out" else failure.message
        response = render(request, "sign_in.html", problem=problem, next=_next(request))
    else:
        response = render(request, "failure.html", failure=failure)
    response.status_code = failure.status
    response.headers.update({name: value for name, value in failure.headers.items() if name != "content-type"})
    return response


def _next(request: ApiRequest) -> str:
    """Where the browser was going, from /dashboard on."""
    if request.method == "POST":
        return str(request.query_params.get("next", ""))
    query = request.scope["query_string"].decode("latin-1")
    return request.scope["path"].removeprefix("/dashboard") + (f"?{query}" if query else "")


async def _form(request: ApiRequest) -> dict[str, str]:
    """Anybody may send this, so it has a small limit of its own."""
    body = b""
    async with aclosing(request.chunks()) as chunks:
        async for chunk in chunks:
            if len(body := body + chunk) > _FORM_BYTES:
                raise TooLargeError(f"The sign-in form is larger than {_FORM_BYTES} bytes.")
    return dict(parse_qsl(body.decode(errors="replace")))


def _redirect(request: ApiRequest, place: str, ticket: str) -> Response[str]:
    """With no Path, the cookie's is the folder of this request: /dashboard, under whatever prefix the browser sees."""
    cookie = f"{COOKIE}={ticket}; Max-Age={LIFETIME_SECONDS if ticket else 0}; HttpOnly; SameSite=Lax"
    headers = request.plain_headers
    schemes = (request.scope["scheme"], headers.get("x-forwarded-proto", ""), headers.get("origin", ""))
    if any(scheme.startswith("https") for scheme in schemes):
        cookie += "; Secure"
    return Response("", status_code=303, headers={"location": home(request) + place, "set-cookie": cookie})
