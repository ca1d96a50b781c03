"""Every route of the API, and which of them need a key."""

from litestar import Router

from gateway.api import (
    approvals,
    cache,
    chat,
    connections,
    conversations,
    credentials,
    files,
    health,
    keys,
    knowledge,
    ledger,
    mcp,
    mcp_admin,
    messages,
    metrics,
    responses,
    sessions,
    tools,
    turns,
    users,
)
from gateway.api.request import authenticate
from gateway.api.urls import read_url
from gateway.api.webchat.assets import router as chat_assets
from gateway.api.webchat.pictures import follow_picture_link
from gateway.api.webchat.routes import router as chat_router

_APIS = {"chat": chat, "responses": responses, "conversations": conversations, "messages": messages}


def routers() -> list[Router]:
    guarded = [
        *(Router("/openai/v1", route_handlers=module.ROUTES, tags=[tag]) for tag, module in _APIS.items()),
        Router("/v1", route_handlers=[each for api in _APIS.values() for each in api.ROUTES], include_in_schema=False),
        Router(turns.ANTHROPIC_PREFIX, route_handlers=[*messages.ROUTES, *chat.MODEL_ROUTES], include_in_schema=False),
        *(module.router for module in (tools, sessions, files, credentials, cache, approvals, knowledge, metrics)),
        connections.router,
        mcp_admin.router,
        keys.router,
        ledger.router,
        users.router,
        chat_router,
    ]
    return [
        Router("/", route_handlers=guarded, guards=[authenticate, read_url]),
        mcp.router,
        mcp.metadata_router,
        health.router,
        Router("/", route_handlers=[files.follow_link, knowledge.follow_passage_link, follow_picture_link]),
        chat_assets,
    ]
