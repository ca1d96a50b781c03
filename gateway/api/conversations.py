"""The conversations of the Responses API. Each is a session, under the same id."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from litestar import delete, get, post
from litestar.params import FromPath, FromQuery
from litestar.types import ASGIApp
from msgspec import Meta, Struct

from gateway.api import turns
from gateway.api.exchange import Exchange
from gateway.api.request import ApiRequest
from gateway.api.responses import Order, PageSize
from gateway.dialects.responses import objects
from gateway.dialects.responses.asking import Metadata
from gateway.runs.admission import conversation_of, find_conversation
from gateway.runs.conversations import ConversationView

_OURS = "conv_tw"

Items = Annotated[list[dict[str, Any]], Meta(max_length=20)]


class NewConversation(Struct):
    items: Items | None = None
    """What it begins with."""
    metadata: Metadata | None = None
    """Up to 16 labels of the client's own."""


class ConversationChange(Struct):
    metadata: Metadata | None
    """Takes the place of what it has."""


class NewItems(Struct):
    items: Items
    """As in a response's `input`."""


@post("/conversations", status_code=200, body=NewConversation)
async def create_conversation(request: ApiRequest) -> ASGIApp:
    """Create a session, as a conversation."""
    request.principal.require_key()
    asked = await request.parse(NewConversation)
    services = request.services
    key = request.principal.key

    async def work(exchange: Exchange) -> None:
        session = await services.sessions.create_session(_OURS + secrets.token_hex(12), key=key.account, user=key.user)
        conversation = ConversationView(services.engine, request.principal, session)
        try:
            services.access.sign(session, request.principal)
            if session.writer:
                await session.touch()
            if asked.items:
                await conversation.add(asked.items)
            if asked.metadata:
                await conversation.set_metadata(asked.metadata)
        except Exception:
            await services.sessions.delete_session(session.session_id, key=key.account)
            raise
        await exchange.json(await conversation.describe())

    return Exchange(request, work)


@get("/conversations/{conversation_id:str}")
async def retrieve_conversation(request: ApiRequest, conversation_id: FromPath[str]) -> ASGIApp:
    """A conversation, or any other session of the caller's."""
    return await _about(request, conversation_id, "", ConversationView.describe)


@post("/conversations/{conversation_id:str}", status_code=200, body=ConversationChange)
async def update_conversation(request: ApiRequest, conversation_id: FromPath[str]) -> ASGIApp:
    """Replace a conversation's metadata."""

    async def answer(conversation: ConversationView) -> Any:
        request.principal.require_unpinned()
        await conversation.set_metadata((await request.parse(ConversationChange)).metadata or {})
        return await conversation.describe()

    return await _about(request, conversation_id, "", answer)


@delete("/conversations/{conversation_id:str}", status_code=200)
async def delete_conversation(request: ApiRequest, conversation_id: FromPath[str]) -> ASGIApp:
    """Delete the session, with its responses and its files."""

    async def answer(conversation: ConversationView) -> Any:
        request.principal.require_key()
        await request.services.runs.delete_session(conversation.session)
        return {"id": conversation_id, "object": "conversation.deleted", "deleted": True}

    return await _about(request, conversation_id, "", answer)


@get("/conversations/{conversation_id:str}/items")
async def list_conversation_items(
    request: ApiRequest,
    conversation_id: FromPath[str],
    after: FromQuery[str | None] = None,
    limit: PageSize = 20,
    order: Order = "desc",
) -> ASGIApp:
    """The conversation as its client has seen it."""

    async def answer(conversation: ConversationView) -> Any:
        items = await conversation.items(newest_first=order == "desc", after=after, count=limit + 1)
        return objects.page(items, None, limit)

    return await _about(request, conversation_id, "/items", answer)


@post("/conversations/{conversation_id:str}/items", status_code=200, body=NewItems)
async def add_conversation_items(request: ApiRequest, conversation_id: FromPath[str]) -> ASGIApp:
    """Add items, without asking a model."""

    async def answer(conversation: ConversationView) -> Any:
        request.principal.require_unpinned()
        added = await conversation.add((await request.parse(NewItems)).items)
        return objects.page(added, None, len(added))

    return await _about(request, conversation_id, "/items", answer)


@get("/conversations/{conversation_id:str}/items/{item_id:str}")
async def retrieve_conversation_item(
    request: ApiRequest, conversation_id: FromPath[str], item_id: FromPath[str]
) -> ASGIApp:
    """One item."""
    return await _about(request, conversation_id, f"/items/{item_id}", lambda conversation: conversation.item(item_id))


@delete("/conversations/{conversation_id:str}/items/{item_id:str}", status_code=200)
async def delete_conversation_item(
    request: ApiRequest, conversation_id: FromPath[str], item_id: FromPath[str]
) -> ASGIApp:
    """Take an item out of what the model sees. One of a reply takes the whole reply with it."""

    async def answer(conversation: ConversationView) -> Any:
        request.principal.require_unpinned()
        await conversation.delete(item_id)
        return await conversation.describe()

    return await _about(request, conversation_id, f"/items/{item_id}", answer)


async def _about(
    request: ApiRequest, conversation_id: str, rest_of_path: str, answer: Callable[[ConversationView], Awaitable[Any]]
) -> ASGIApp:
    engine = request.services.engine
    principal = request.principal
    path = f"conversations/{conversation_id}{rest_of_path}"
    may_be_theirs = not conversation_id.startswith(_OURS) and turns.may_be_the_providers(request, path)
    if may_be_theirs and not await find_conversation(engine, principal, conversation_id):
        return await turns.relay_path(request, path)
    session = await conversation_of(engine, principal, conversation_id)
    engine.access.sign(session, principal)
    reply = await answer(ConversationView(engine, principal, session, shows_system=not principal.pinned))
    return Exchange(request, lambda exchange: exchange.json(reply))


ROUTES = [
    create_conversation,
    retrieve_conversation,
    update_conversation,
    delete_conversation,
    list_conversation_items,
    add_conversation_items,
    retrieve_conversation_item,
    delete_conversation_item,
]
