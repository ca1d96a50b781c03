"""The route that a chat reads."""

from typing import Annotated

from litestar import Router, get
from litestar.params import QueryParameter
from litestar.response import Stream

from gateway.api.request import ApiRequest
from gateway.api.sessions import WHOSE, Account, Id
from gateway.api.webchat.stream import ChatStream
from gateway.api.webchat.turns import ChatPage
from gateway.dialects.sink import STREAM_HEADERS
from gateway.identity import Principal


@get("/api/sessions/{session_id:str}/chat")
async def read_chat(
    request: ApiRequest,
    session_id: Id,
    account: Account,
    before: Annotated[int | None, QueryParameter(ge=0, description="The id of a turn.")] = None,
    stream: Annotated[bool, QueryParameter(description="Sends the page as an event, and then each change.")] = False,
    with_files: Annotated[
        bool, QueryParameter(description="Gives the last turn's `attached` their `data`, to send its message again.")
    ] = False,
) -> ChatPage:
    """The latest 20 turns, as `<toolway-chat>` draws them. A session that does not exist has none."""
    owner = request.principal
    if account != owner.key.account:
        owner = Principal.of(request.services.access.key_of(account))
    chat = ChatStream(request, owner, session_id)
    page = await chat.first_page(before)
    if with_files:
        await chat.add_files(page)
    page.most_file_bytes = request.services.config.limits.body_bytes * 3 // 4  # they are sent in base64
    if stream and before is None:
        return Stream(chat.events(page), headers=STREAM_HEADERS)  # type: ignore[return-value]
    return page


router = Router("/", route_handlers=[read_chat], dependencies=WHOSE, tags=["sessions"])
