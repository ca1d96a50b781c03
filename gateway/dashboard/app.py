"""The dashboard's routes, as an app of their own."""

from litestar import Litestar, Router
from litestar.datastructures import State

from gateway.api import approvals, cache, chat, files, keys, knowledge, ledger, sessions, tools
from gateway.api.changes import record_change
from gateway.api.failures import answer_error
from gateway.api.request import ApiRequest
from gateway.api.services import Services
from gateway.api.urls import read_url
from gateway.dashboard.access import admit
from gateway.dashboard.assets import static_file
from gateway.dashboard.health import Health
from gateway.dashboard.pages.approvals import approvals_page
from gateway.dashboard.pages.audit import audit_page
from gateway.dashboard.pages.cache import cache_page
from gateway.dashboard.pages.keys import key_page, keys_page
from gateway.dashboard.pages.knowledge import knowledge_page
from gateway.dashboard.pages.playground import playground_page
from gateway.dashboard.pages.playground import router as playground_router
from gateway.dashboard.pages.requests import request_page, requests_page
from gateway.dashboard.pages.sessions import session_page, sessions_page
from gateway.dashboard.pages.spend import spend_page
from gateway.dashboard.pages.tools import tool_page, tools_page
from gateway.dashboard.pages.traffic import traffic_page
from gateway.dashboard.sign_in import failure_page, revisit_sign_in, sign_in, sign_out

_PAGES = [cache_page, traffic_page, tools_page, tool_page, sessions_page, session_page]
_PAGES += [
    requests_page,
    request_page,
    spend_page,
    audit_page,
    keys_page,
    key_page,
    approvals_page,
    knowledge_page,
    playground_page,
]
_API = [module.router for module in (cache, tools, sessions, files, approvals, knowledge, ledger, keys)]


def create_app(services: Services) -> Litestar:
    api = Router(
        "/dashboard",
        route_handlers=[*_API, chat.create_chat_completion, playground_router],
        guards=[admit, read_url],
        exception_handlers={Exception: answer_error},
    )
    pages = Router("/dashboard", route_handlers=_PAGES, guards=[admit])
    unguarded = Router("/dashboard", route_handlers=[static_file, sign_in, revisit_sign_in, sign_out])
    return Litestar(
        [unguarded, pages, api],
        request_class=ApiRequest,
        request_max_body_size=None,
        exception_handlers={Exception: failure_page},
        state=State({"services": services, "health": Health(services)}),
        before_send=[record_change],
        logging_config=None,
        openapi_config=None,
    )
