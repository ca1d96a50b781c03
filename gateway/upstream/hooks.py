"""`Plugin.before_model`. It works on the bytes of each try, so no call escapes it, and nothing of it can be stored."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from gateway.common.heavy import off_loop_if_heavy
from gateway.core.decoding import decode
from gateway.dialects.hooked import Shape, shape_at
from gateway.errors import BadRequestError, ForbiddenError
from gateway.executor.plugins import ModelRequest, Plugins
from gateway.identity import Policy
from gateway.toolspec import ToolError
from gateway.upstream.client import Request

T = TypeVar("T")

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_ANY = msgspec.json.Decoder()
_MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, msgspec.MsgspecError)


async def through_hooks(
    plugins: Plugins, request: Request, model: str, upstream: str, policy: Policy | None
) -> Request:
    """The request to send. One that no hook changes stays as it is, byte for byte."""
    shape = shape_at(request.url.path)
    body = request.body
    if shape is None or not body:
        return request

    async def compute(work: Callable[[], T]) -> T:
        return await off_loop_if_heavy(body, work)

    fields = decode(body, _FIELDS)
    shown = ModelRequest(await compute(lambda: _read(shape, fields)), model, upstream)
    if policy:
        shown.key = policy.principal.key.name
        shown.user = policy.user
        shown.session_id = policy.session.session_id if policy.session else None
        shown.context = policy.context
    try:
        await plugins.before_model(shown)
    except ToolError as error:
        raise ForbiddenError(str(error), code="refused_by_plugin") from None
    changed = await compute(lambda: _written(shape, fields, shown))
    return request if changed is None else msgspec.structs.replace(request, body=changed)


def _read(shape: Shape, fields: dict[str, Raw]) -> list[dict[str, Any]]:
    """What no hook can read must not go up unread."""
    given = {name: decode(fields[name], _ANY, name) for name in shape.fields if name in fields}
    try:
        return msgspec.convert(shape.read(given), list[dict[str, Any]])
    except _MISSHAPEN:
        name = shape.fields[-1]
        raise BadRequestError(f"{name} does not have the shape that its API asks for.", param=name) from None


def _written(shape: Shape, fields: dict[str, Raw], shown: ModelRequest) -> bytes | None:
    """None where the messages are as they were."""
    if shown.messages == _read(shape, fields):
        return None
    others = {name: value for name, value in fields.items() if name not in shape.fields}
    try:
        return msgspec.json.encode(others | shape.write(msgspec.convert(shown.messages, list[dict[str, Any]])))
    except _MISSHAPEN:
        problem = "A plugin's before_model left messages that are not in Chat's shape, so the model was not asked."
        raise ForbiddenError(problem, code="refused_by_plugin") from None
