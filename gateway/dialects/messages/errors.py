"""The gateway's errors, in the Messages API's envelope."""

from typing import Any

from gateway.dialects import sse
from gateway.dialects.base import status_that_is_not_retried
from gateway.dialects.faults import is_overflow
from gateway.errors import GatewayError

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def envelope(error: GatewayError) -> dict[str, Any]:
    status = status_that_is_not_retried(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Claude Code compacts its history when it reads these words.
    message = f"prompt is too long: {error.message}" if is_overflow(error) else error.message
    detail = {"type": kind, "message": message, "param": error.param, "code": error.code}
    return error.envelope() | {"type": "error", "error": detail, "request_id": None}


def error_event(error: GatewayError) -> bytes:
    return sse.named_event(envelope(error))
