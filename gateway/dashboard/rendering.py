"""Templates into pages."""

import asyncio
from contextlib import suppress
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from litestar import Response

from gateway.api.approvals import pending_for
from gateway.api.budgets import LIMIT_NAMES
from gateway.api.request import ApiRequest
from gateway.dashboard import figures
from gateway.dashboard.arguments import as_data, gist, labelled_parts
from gateway.dashboard.menu import groups_of, menu_of
from gateway.errors import UnavailableError
from gateway.store.users import account_of, key_of

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


async def page(request: ApiRequest, template: str, **values: Any) -> Response[str]:
    """A page of the dashboard, whose menu shows how many approvals wait for this visitor."""
    if "waiting" not in values and request.principal.approver:
        with suppress(UnavailableError):
            values["waiting"] = await pending_for(request)
    return await asyncio.to_thread(render, request, template, **values)  # a large page must not hold up streams


async def ledger_page(request: ApiRequest, template: str, **values: Any) -> Response[str]:
    """A page whose figures come from the ledger, and which says so if they are not whole."""
    return await page(request, template, ledger=await request.services.ledger.status(), **values)


def render(request: ApiRequest, template: str, **values: Any) -> Response[str]:
    services = request.services
    principal = request.scope.get("auth")
    shared = {
        "home": home(request),
        "signed_in": principal.name if principal and not services.access.keyring.open else None,
        "zone": services.sessions.zone,
        "waiting": (),
        "reload_problems": services.reload_problems if principal and principal.admin else [],
        "menu": {section.name: section.place for section in menu_of(request, principal)},
        "groups": groups_of(request, principal),
    }
    html = _environment().get_template(template).render(shared | values)
    return Response(html, media_type="text/html", headers=dict(_HEADERS))


def home(request: ApiRequest) -> str:
    """/dashboard, relative to this request, which is right under any prefix, even one that a proxy strips."""
    depth = request.scope["path"].count("/") - 1 + request.scope["raw_path"].partition(b"?")[0].endswith(b"/")
    return "../" * depth + "dashboard"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("gateway.dashboard"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(figures.FILTERS, labelled_parts=labelled_parts, gist=gist, as_data=as_data)
    environment.globals["account_of"] = account_of
    environment.globals["limit_names"] = LIMIT_NAMES
    environment.filters["key_name"] = key_of
    return environment
