"""Cutting a result that is too long for the model, with a notice that says how to go on."""

from msgspec import Struct

from gateway.core.tokens import clip, estimate

READ_RESULT = "read_result"

_NOTICE_CHARS = 200
_NOTICE_TOKENS = 60
_CAN_GO_ON = " for the rest.]"


class PageSize(Struct, frozen=True):
    """How much of a result the model sees."""

    chars: int
    tokens: int | None = None


def fits(text: str, size: PageSize) -> bool:
    return len(text) <= size.chars and (size.tokens is None or estimate(text) <= size.tokens)


def page(text: str, offset: int, result_id: str | None, size: PageSize) -> str:
    """As much of the text as fits, from `offset` on."""
    rest = text[offset : offset + size.chars + 1]
    if fits(rest, size):
        return rest
    shown = rest[: size.chars - _NOTICE_CHARS]
    if size.tokens is not None:
        shown = clip(shown, max(size.tokens - _NOTICE_TOKENS, 10))
    end = offset + len(shown)
    notice = f"[Cut at character {end} of {len(text)} (limits.result_chars)."
    if result_id is None:
        return f"{shown}\n\n{notice} Ask for less at a time.]"
    return f'{shown}\n\n{notice} Call {READ_RESULT} with result_id "{result_id}" and offset {end}{_CAN_GO_ON}'


def has_more(content: object) -> bool:
    """Whether a tool message ends with the offer of another page."""
    if isinstance(content, list) and content:  # its text, and then images
        content = content[0].get("text")
    return isinstance(content, str) and content.endswith(_CAN_GO_ON)
