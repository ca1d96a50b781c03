"""The routes and the dashboard as one ASGI app."""

from litestar import Litestar, Router
from litestar.datastructures import State

from gateway import dashboard
from gateway.api import approvals, cache, chat, docs, files, health, knowledge, mcp, metrics, sessions, tools
from gateway.api.failures import answer_error
from gateway.api.front import Front
from gateway.api.request import ApiRequest, authenticate
from gateway.services import Services


def create_app(services: Services) -> Front:
    guarded = [
        Router("/openai/v1", route_handlers=chat.ROUTES),
        Router("/v1", route_handlers=chat.ROUTES, include_in_schema=False),
        *(module.router for module in (tools, sessions, files, cache, approvals, knowledge, mcp, metrics)),
    ]
    app = Litestar(
        [Router("/", route_handlers=guarded, guards=[authenticate]), health.router, docs.router, dashboard.router],
        request_class=ApiRequest,
        request_max_body_size=None,  # ApiRequest holds the limits, and names them
        exception_handlers={Exception: answer_error},
        state=State({"services": services}),
        logging_config=None,
        openapi_config=None,
    )
    return Front(app, services)
