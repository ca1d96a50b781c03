"""Recognising a provider's error, in whatever shape and under whatever status it comes, and what kind it is."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from gateway.errors import GatewayError, UpstreamError


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_STATUS = re.compile("[45][0-9][0-9]")
_STATUS_OF_KIND = {
    **dict.fromkeys(("invalid_request_error", "context_length_exceeded"), 400),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "insufficient_quota"), 429),
    **dict.fromkeys(("overloaded_error", "server_is_overloaded"), 503),
}
_SAFETY_STOP = _words(
    r"policy_?violation$",
    r"^(bio|cyber)_policy$",
    r"^content_filter$",
    r"^moderation_blocked$",
    r"^data_inspection_failed$",
    r"^invalid_prompt$",
)
"""In an error's code or type."""
_FAULTS_OF_THE_REQUEST = (
    *("data_residency_mismatch", "invalid_image", "invalid_image_format", "invalid_base64_image", "invalid_image_url"),
    *("image_too_large", "image_too_small", "image_parse_error", "invalid_image_mode", "image_file_too_large"),
    *("unsupported_image_media_type", "empty_image_file", "failed_to_download_image", "image_file_not_found"),
)
"""Codes that can come inside a stream, and that no other try would mend."""
_OVERFLOW = _words(
    r"context[ _-]?(length|window|size|limit)",
    r"maximum (context|model length|prompt length)",
    r"(prompt|input)[ _](is )?too[ _]long",
    r"too many (input )?tokens",
    r"exceeds? (the )?max(imum)? (allowed )?(input )?length",
    r"reduce (the length|your message size)",
    r"max_tokens must be at least 1, got -",
    r"input token count",
    r"input tokens exceed",
    r"range of input length",
    r"exceeded model token limit",
    r"prompt ?超长",
)
_OUT_OF_CREDIT = _words(
    r"(answered \d+|reported an error): "
    r"(your credit balance is too low|insufficient balance|you have reached your specified [\w ]{0,30}usage limits)"
)
_UNWANTED_CALL = _words(r"tool.choice is none, but (the )?model called a tool")
_FORCED_CHOICE = _words(
    "when tool_choice forces tool use",
    r"thinking mode does not support this tool_choice",
    r"tool_choice.{0,80}(not supported for this model|incompatible with thinking|in thinking mode)",
)
_NEEDS_RESPONSES = _words(
    r"use (the )?/?v1/responses", r"only supported in /?v1/responses", "chatCompletion operation does not work"
)
_NO_SUCH_API = _words(r"not supported (with|by|in) (the )?responses api", "does not support (the )?responses api")
_PLACES_OF_AN_ERROR = frozenset(("error", "response", "base_resp", "message", "detail", "msg"))
_RETRY_DELAY = re.compile(rb'"retryDelay": ?"([0-9]{1,9}(?:\.[0-9]{1,9})?)s"')


def error_in(payload: Any) -> UpstreamError | None:
    """The error that a reply or a chunk holds, if it holds one."""
    if not isinstance(payload, dict):
        return next(filter(None, map(error_in, payload)), None) if isinstance(payload, list) else None
    if _PLACES_OF_AN_ERROR.isdisjoint(payload):
        return None
    if error := payload.get("error"):
        return _error(error)
    if isinstance(response := payload.get("response"), dict) and response.get("error"):
        return _error(response["error"])
    if isinstance(status := payload.get("base_resp"), dict) and status.get("status_code"):
        return _error({"message": status.get("status_msg"), "code": str(status["status_code"])})
    is_event = "choices" in payload or payload.get("type") == "message_start"
    return _error(payload) if not is_event and _message(payload) else None


def with_status_of_its_kind(error: UpstreamError) -> UpstreamError:
    """For an error inside a stream, whose status was 200."""
    if not is_safety_stop(error):
        error.status = _STATUS_OF_KIND.get(error.code or "") or _STATUS_OF_KIND.get(error.type) or error.status
    return error


def error_of(status: int, body: bytes, headers: Mapping[str, str]) -> UpstreamError:
    """The error of a reply whose status says that it failed."""
    try:
        error = error_in(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        error = None
    detail = error.message if error else body[:300].decode(errors="replace").strip()
    error = error or UpstreamError(detail)
    error.message = f"answered {status}: {detail.removeprefix('reported an error: ') or 'no reason given'}"
    error.status = status if 400 <= status < 600 else 502
    if error.type == "overloaded_error":  # Anthropic's 529 is no status that clients know
        error.status = 503
    _settle_status_of_safety_stop(error)
    error.body = body if status >= 400 else None
    error.headers = dict(headers)
    if delay := _RETRY_DELAY.search(body):  # Gemini's way to say Retry-After
        error.headers.setdefault("retry-after", delay[1].decode())
    if _says(error, _FORCED_CHOICE):
        error.param = "tool_choice"
        error.message += " A model that thinks cannot be forced to call a tool; set tool_choice to auto."
    return error


def is_safety_stop(error: UpstreamError) -> bool:
    """The provider has blocked the request. To send it again, or to another, would be to work round that."""
    return any(_SAFETY_STOP.search(name) for name in (error.code or "", error.type))


def is_overflow(error: GatewayError) -> bool:
    """The prompt is too long for the model's window."""
    return error.status != 429 and _says(error, _OVERFLOW)


def is_out_of_credit(error: UpstreamError) -> bool:
    """Only how the message begins counts. Further on it may quote the request, and this rests the upstream for all."""
    opening = error.message.partition("' ")[2] if error.message.startswith("The upstream") else error.message
    return (
        error.status == 402 or "insufficient_quota" in (error.code, error.type) or bool(_OUT_OF_CREDIT.match(opening))
    )


def is_unwanted_call(error: UpstreamError) -> bool:
    """The model called a tool under `tool_choice: none`, and the provider made an error of that."""
    return _says(error, _UNWANTED_CALL)


def is_garbled_call(error: UpstreamError) -> bool:
    """The provider could not read the model's call. The next sample may be better."""
    return error.code == "tool_use_failed" and not is_unwanted_call(error)


def is_transient(error: UpstreamError) -> bool:
    """The provider is down or busy, and the request may be sound."""
    return _is_retried(error.status) and not (is_overflow(error) or is_unwanted_call(error))


def names_responses(error: UpstreamError) -> bool:
    """The model takes this request only through the Responses API."""
    return _says(error, _NEEDS_RESPONSES)


def lacks_api(error: UpstreamError) -> bool:
    """The provider has no such route, or not for this model."""
    is_about_the_route = error.param in (None, "model") and error.code != "model_not_found"
    return (error.status in (404, 405, 501) and is_about_the_route) or _says(error, _NO_SUCH_API)


def _is_retried(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _says(error: GatewayError, words: re.Pattern[str]) -> bool:
    return bool(words.search(f"{error.code} {error.message[:4000]}"))


def _message(fields: dict[str, Any]) -> Any:
    return fields.get("message") or fields.get("detail") or fields.get("msg")


def _error(detail: Any) -> UpstreamError:
    fields = detail if isinstance(detail, dict) else {"message": detail}
    code = fields.get("code")
    param = fields.get("param")
    kind = fields.get("type")
    error = UpstreamError(
        f"reported an error: {_message(fields) or detail}{_cause_in(fields.get('metadata'))}",
        code=None if code is None else str(code),
        param=param if isinstance(param, str) else None,
        status=int(str(code)) if _STATUS.fullmatch(str(code)) else None,
    )
    if isinstance(kind, str) and kind:
        error.type = kind
    if stop := _safety_stop_in(fields.get("metadata")):
        error.type = stop
    if error.code in _FAULTS_OF_THE_REQUEST:
        error.status = 400
    _settle_status_of_safety_stop(error)
    return error


def _safety_stop_in(metadata: Any) -> str | None:
    """OpenRouter's code is only a status."""
    if not isinstance(metadata, dict):
        return None
    if "flagged_input" in metadata:
        return "content_policy_violation"
    kind = str(metadata.get("error_type"))
    return kind if _SAFETY_STOP.search(kind) else None


def _settle_status_of_safety_stop(error: UpstreamError) -> None:
    """It must be one that clients do not retry."""
    if is_safety_stop(error) and _is_retried(error.status):
        error.status = 400


def _cause_in(metadata: Any) -> str:
    """OpenRouter's own message is only "Provider returned error"."""
    if not isinstance(metadata, dict):
        return ""
    given = [metadata.get(name) for name in ("provider_name", "error_type", "reasons", "raw")]
    cause = ": ".join(str(each) for each in given if each)
    return f" ({cause})" if cause else ""
