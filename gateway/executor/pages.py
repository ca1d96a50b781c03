"""Cutting a result that is too long for the model, with a notice that says how to go on."""

from gateway.executor.calls import CallSite
from gateway.protocol.tokens import clip, estimate

READ_RESULT = "read_result"

_NOTICE_CHARS, _NOTICE_TOKENS = 200, 60
_CAN_GO_ON = " for the rest.]"


def fits(text: str, site: CallSite) -> bool:
    return len(text) <= site.max_chars and (site.max_tokens is None or estimate(text) <= site.max_tokens)


def page(text: str, offset: int, result_id: str | None, site: CallSite) -> str:
    """As much of the text as fits, from `offset` on."""
    if fits(rest := text[offset : offset + site.max_chars + 1], site):
        return rest
    shown = rest[: site.max_chars - _NOTICE_CHARS]
    if site.max_tokens is not None:
        shown = clip(shown, max(site.max_tokens - _NOTICE_TOKENS, 10))
    end = offset + len(shown)
    notice = f"[Cut at character {end} of {len(text)} (limits.result_chars)."
    if result_id is None:
        return f"{shown}\n\n{notice} Ask for less at a time.]"
    return f'{shown}\n\n{notice} Call {READ_RESULT} with result_id "{result_id}" and offset {end}{_CAN_GO_ON}'


def has_more(content: object) -> bool:
    """Whether a tool message ends with the offer of another page."""
    return isinstance(content, str) and content.endswith(_CAN_GO_ON)
