"""A browser's way to an MCP server's authorization server, and back.

No link may tie one person's account to another's name. One of the issuer's people must be signed in here as the link's
user. A key's user has no such sign-in, so the page names them and the server, and goes on only when they say so.
Either way, only the browser that went on can finish.
"""

import hashlib
from typing import Any

from litestar import Response, get, post
from litestar.params import FromPath

from gateway.api.connections import oauth_of, require_use
from gateway.api.failures import as_gateway_error
from gateway.api.request import ApiRequest
from gateway.config import PEOPLE_KEY
from gateway.dashboard.access import require_same_origin, signed_in
from gateway.dashboard.rendering import render
from gateway.dashboard.sign_in import cookie_for, failure_page, own_address, redirect
from gateway.errors import ForbiddenError
from gateway.executor.sign_ins import Errand, OpenLink
from gateway.identity import Principal

_FLOW_SECONDS = 3600
_WRONG_PERSON = "wrong_person"


def _failure(request: Any, error: Exception) -> Response[str]:
    """A key's user has no business with the dashboard's menu, or with its sign-in form."""
    failure = as_gateway_error(error)
    if failure.status == 401 or failure.code == _WRONG_PERSON:
        return failure_page(request, error)
    request.activity.fail(failure)
    response = render(request, "connect.html", step="failed", problem=request.services.secrets.redact(failure.message))
    response.status_code = failure.status
    return response


@get("/connect", exception_handlers={Exception: _failure})
async def show_link(request: ApiRequest) -> Response[str]:
    errand = (await _link(request)).errand
    host = oauth_of(request.services, errand.server).host
    is_person = errand.keeper == PEOPLE_KEY
    return leading_away(render(request, "connect.html", step="ask", errand=errand, host=host, is_person=is_person))


@post("/connect", exception_handlers={Exception: _failure})
async def follow_link(request: ApiRequest) -> Response[str]:
    require_same_origin(request.plain_headers)
    link = await _link(request)
    response = await _send_away(request, link.errand, link.challenge)
    await request.services.sign_ins.use_up(link)
    return response


@post("/connect/{server:str}", exception_handlers={Exception: _failure})
async def connect_person(request: ApiRequest, server: FromPath[str]) -> Response[str]:
    """From the Connections page, which needs no link."""
    require_same_origin(request.plain_headers)
    principal = await _visitor(request)
    if principal.person is None:
        raise ForbiddenError("Only a person who has signed in with the issuer has connections.")
    request.scope["auth"] = principal
    require_use(request.services, await request.policy(), server)
    return await _send_away(request, Errand(PEOPLE_KEY, principal.person.user, server), None)


@get("/connect/{which:str}/callback", exception_handlers={Exception: _failure})
async def come_back(request: ApiRequest, which: FromPath[str]) -> Response[str]:
    sign_ins = request.services.sign_ins
    cookie = _cookie_name(request.query_params.get("state", ""))
    errand = sign_ins.errand_in(request.cookies.get(cookie, ""))
    if errand is None:
        raise ForbiddenError("That sign-in was not begun in this browser, or took too long. Start it again.")
    oauth = oauth_of(request.services, errand.server)
    query = request.scope["query_string"].decode("latin-1")
    await oauth.finish(sign_ins.vault(errand), f"{oauth.callback(own_address(request), which)}?{query}", errand.nonce)
    await sign_ins.signed_in(errand)
    return render(request, "connect.html", step="done", errand=errand, is_person=errand.keeper == PEOPLE_KEY)


async def _link(request: ApiRequest) -> OpenLink:
    services = request.services
    link = await services.sign_ins.open(request.query_params.get("ticket", ""), services.access)
    if link.errand.keeper == PEOPLE_KEY:
        person = (await _visitor(request)).person
        if person is None or person.user != link.errand.user:
            problem = "This link is for somebody else. Only they can follow it, once they have signed in here."
            raise ForbiddenError(problem, code=_WRONG_PERSON)
    return link


async def _visitor(request: ApiRequest) -> Principal:
    identity = request.services.config.identity
    if not (identity and identity.client_id):
        raise ForbiddenError("People cannot sign in here, so cannot connect. The operator must set identity.client_id.")
    return await signed_in(request)


async def _send_away(request: ApiRequest, errand: Errand, challenge: str | None) -> Response[str]:
    sign_ins = request.services.sign_ins
    errand = Errand(errand.keeper, errand.user, errand.server)  # its nonce is this browser's alone
    oauth = oauth_of(request.services, errand.server)
    begun = await oauth.start(sign_ins.vault(errand), own_address(request), errand.nonce, challenge)
    return redirect(begun.url, cookie_for(request, _cookie_name(begun.state), sign_ins.cookie(errand), _FLOW_SECONDS))


def _cookie_name(state: str) -> str:
    """Several sign-ins may be under way in one browser."""
    return f"toolway_connect_{hashlib.sha256(state.encode()).hexdigest()[:16]}"


def leading_away(response: Response[str]) -> Response[str]:
    """A browser holds each redirect after a form to the page's policy, and these lead to another site."""
    policy = response.headers["content-security-policy"]
    response.headers["content-security-policy"] = policy.replace("form-action 'self'", "form-action *")
    return response


ROUTES = [show_link, follow_link, connect_person, come_back]
