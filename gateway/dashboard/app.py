"""The dashboard's routes, as an app of their own."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from litestar import Litestar, Router
from litestar.datastructures import State

from gateway.api import (
    approvals,
    cache,
    chat,
    connections,
    files,
    keys,
    knowledge,
    ledger,
    mcp_admin,
    sessions,
    tools,
    users,
)
from gateway.api.failures import answer_error
from gateway.api.request import ApiRequest
from gateway.api.services import Services
from gateway.api.urls import read_url
from gateway.api.webchat.routes import router as chat_router
from gateway.dashboard import connecting
from gateway.dashboard.access import admitting
from gateway.dashboard.assets import static_file
from gateway.dashboard.health import HealthCheck
from gateway.dashboard.menu import MenuSection, Right, admins, approvers, auditors, people, those_with_a_model
from gateway.dashboard.pages.approvals import approvals_page
from gateway.dashboard.pages.audit import audit_page
from gateway.dashboard.pages.cache import cache_entries_page, cache_page
from gateway.dashboard.pages.connections import connections_page
from gateway.dashboard.pages.keys import key_page, keys_page
from gateway.dashboard.pages.knowledge import knowledge_page, uploads_router
from gateway.dashboard.pages.playground import playground_page
from gateway.dashboard.pages.playground import router as playground_router
from gateway.dashboard.pages.requests import request_page, requests_page
from gateway.dashboard.pages.servers import servers_page
from gateway.dashboard.pages.sessions import session_page, sessions_page
from gateway.dashboard.pages.spend import spend_page
from gateway.dashboard.pages.tools import tool_page, tools_page
from gateway.dashboard.pages.traffic import traffic_page
from gateway.dashboard.pages.users import users_page
from gateway.dashboard.sign_in import failure_page, go_to_issuer, return_from_issuer, revisit_sign_in, sign_in, sign_out

_MENU = {
    "Monitor": [
        MenuSection("cache", admins, [cache_page, cache_entries_page], [cache.router], path=""),
        MenuSection("traffic", auditors, [traffic_page]),
        MenuSection("requests", auditors, [requests_page, request_page], [ledger.router]),
        MenuSection("spend", auditors, [spend_page]),
        MenuSection("audit", auditors, [audit_page]),
    ],
    "Conversations": [
        MenuSection("sessions", admins, [sessions_page, session_page], [sessions.router]),
        MenuSection("approvals", approvers, [approvals_page]),
        MenuSection(
            "playground",
            those_with_a_model,
            [playground_page],
            [playground_router, chat_router, chat.create_chat_completion],
        ),
    ],
    "Abilities": [
        MenuSection("tools", admins, [tools_page, tool_page], [tools.router]),
        MenuSection("servers", admins, [servers_page], [mcp_admin.router]),
        MenuSection("knowledge", admins, [knowledge_page], [knowledge.router, uploads_router]),
    ],
    "Access": [
        MenuSection("keys", admins, [keys_page, key_page], [keys.router]),
        MenuSection("users", admins, [users_page], [users.router]),
        MenuSection("connections", people, [connections_page], [connections.router]),
    ],
}


def create_app(services: Services) -> Litestar:
    open_to_all = [static_file, sign_in, revisit_sign_in, sign_out, go_to_issuer, return_from_issuer]
    routers = [Router("/dashboard", route_handlers=[*open_to_all, *connecting.ROUTES])]
    for section in chain.from_iterable(_MENU.values()):
        routers.append(Router("/dashboard", route_handlers=section.pages, guards=[admitting(section.right)]))
        routers.append(_api(section.api, section.right))
    # The playground calls these too.
    routers.append(_api([approvals.router], lambda principal: approvers(principal) or those_with_a_model(principal)))
    routers.append(_api([files.router], lambda principal: admins(principal) or those_with_a_model(principal)))
    return Litestar(
        routers,
        request_class=ApiRequest,
        request_max_body_size=None,
        exception_handlers={Exception: failure_page},
        state=State({"health": HealthCheck(services), "menu": _MENU}),
        logging_config=None,
        openapi_config=None,
    )


def _api(handlers: Sequence[Any], right: Right) -> Router:
    guards = [admitting(right), read_url]
    return Router("/dashboard", route_handlers=handlers, guards=guards, exception_handlers={Exception: answer_error})
