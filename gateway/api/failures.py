"""Any failure in the error envelope of the route's API."""

import logging
from typing import Any

from litestar import Response
from litestar.exceptions import HTTPException, ValidationException

from gateway.dialects import CHAT, DIALECTS, MESSAGES, Dialect
from gateway.errors import BadRequestError, GatewayError, NotFoundError, RateLimitError, UnavailableError, UpstreamError

log = logging.getLogger("toolway")

_LINKS = ("/passages", "/files/", "/api/knowledge/passages/")
"""People open these in a browser, where a failure is a sentence."""


def answer_error(request: Any, error: Exception) -> Response[Any]:
    failure = as_gateway_error(error)
    request.activity.fail(failure)
    if isinstance(failure, RateLimitError | UnavailableError):
        request.services.engine.turned_away.add(request.activity)
    headers = {name: value for name, value in failure.headers.items() if name != "content-type"}
    if isinstance(failure, UpstreamError) and failure.body is not None:  # standard mode relays the provider's own
        media_type = failure.headers.get("content-type", "application/json")
        return Response(failure.body, status_code=failure.status, headers=headers, media_type=media_type)
    if request.scope["path"].startswith(_LINKS) and "text/html" in request.plain_headers.get("accept", ""):
        return Response(f"{failure.message}\n", status_code=failure.status, headers=headers, media_type="text/plain")
    status, envelope = dialect_of(request.scope["path"]).error_reply(failure)
    return Response(envelope, status_code=status, headers=headers, media_type="application/json")


def dialect_of(path: str) -> Dialect:
    if path.startswith("/anthropic/"):
        return MESSAGES
    route = path.removeprefix("/openai").removeprefix("/v1/")
    return next((each for each in DIALECTS.values() if route.startswith(each.path)), CHAT)


def as_gateway_error(error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    if isinstance(error, ValidationException) and isinstance(error.extra, list) and error.extra:
        field = error.extra[0].get("key")
        problem = error.extra[0].get("message")
        return BadRequestError(f"{field} is not valid: {problem}.", param=field, code="invalid_value")
    if isinstance(error, HTTPException) and error.status_code == 404:
        return NotFoundError("There is no such route. /docs lists them.")
    if isinstance(error, HTTPException) and error.status_code < 500:
        return BadRequestError(f"{error.detail.rstrip('.')}.", status=error.status_code, headers=error.headers)
    log.error("A request failed unexpectedly", exc_info=error)
    return GatewayError("The gateway failed. Its log has the cause, under this reply's x-request-id.", code="internal")
