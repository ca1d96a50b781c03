"""Asking a client's user: to confirm a call, or what a server wants to know.

The answer may reach any replica. So an open question is a record of that client's, which the answer replaces.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from gateway.api.mcp_server.messages import Json, McpRequest
from gateway.common.tasks import uninterrupted
from gateway.core.encoding import json_text
from gateway.errors import UnavailableError
from gateway.executor.calls import DISMISSED, Approval, Decision
from gateway.store import Change
from gateway.toolspec import ToolError, UserAnswer

_KIND = "mcp-question"
_OPEN = b"?"
_POLL_SECONDS = 0.1
_SPARE_SECONDS = 60
_NO_FIELDS = {"type": "object", "properties": {}}


@asynccontextmanager
async def opened(request: McpRequest, approval: Approval) -> AsyncIterator[None]:
    """Raises `ToolError` if the client cannot be asked."""
    client = request.client
    mode = "url" if approval.url else "form"
    if mode not in client.abilities or not (client.is_modern or request.send):
        raise ToolError(
            f"{approval.tool_name} needs the user's confirmation, so it did not run. "
            "This MCP client cannot ask for that: it has not declared elicitation."
        )
    name = request.record_name(_KIND, approval.id)
    await request.commit(Change(request.home).put(name, _OPEN, expires=approval.expires_at + _SPARE_SECONDS))
    try:
        yield
    finally:
        with suppress(UnavailableError):
            await uninterrupted(request.services.store.commit(Change(request.home).delete(name)))


async def decision(request: McpRequest, approval: Approval) -> Decision:
    name = request.record_name(_KIND, approval.id)
    stored: bytes | None = _OPEN
    while stored == _OPEN:
        await asyncio.sleep(_POLL_SECONDS)
        with suppress(UnavailableError):
            stored = await request.services.store.value(request.home, name)
    answer = msgspec.json.decode(stored, type=UserAnswer) if stored else UserAnswer("cancel")
    if answer.action == "accept":
        return Decision(True, content=answer.content)
    return Decision(False, DISMISSED if answer.action == "cancel" else None)


async def take_answer(request: McpRequest, approval_id: str, given: Any) -> None:
    """An error, or anything else that is no answer, dismisses the question. A late or second answer changes nothing."""
    try:
        answer = msgspec.convert(given, UserAnswer)
    except msgspec.ValidationError:
        answer = UserAnswer("cancel")
    name = request.record_name(_KIND, approval_id)
    expires = time.time() + _SPARE_SECONDS
    await request.commit(
        Change(request.home).expect(name, _OPEN).put(name, msgspec.json.encode(answer), expires=expires)
    )


def as_elicitation(request: McpRequest, approval: Approval) -> Json:
    """It says who asks."""
    if approval.kind == "confirmation":
        arguments = msgspec.json.format(json_text(approval.arguments))
        params: Json = {"message": f"Run {approval.tool_name} with these arguments?\n{arguments}"}
    elif approval.kind == "sign_in":
        params = {"message": approval.message}
    else:
        params = {"message": f"The MCP server {approval.server} asks: {approval.message}"}
    if approval.url is None:
        params["requestedSchema"] = approval.requested_schema or _NO_FIELDS
    else:
        params |= {"mode": "url", "url": approval.url}
        if not request.client.is_modern:
            params["elicitationId"] = approval.id
    return {"method": "elicitation/create", "params": params}
