"""Token counts: estimating them with no tokenizer, and adding up the ones that providers report."""

import re
from typing import Any

import msgspec

from gateway.core.messages import Message, attachments_of, text_of
from gateway.core.state import PROVIDER_STATE, ProviderState

Usage = dict[str, Any]

_NUMBERS = (int, float)
MOST_TOKENS = 10**9
"""The most that one call counts for. A provider can report any number, and sums must stay exact in Lua's doubles."""
_PER_MESSAGE = 4
_PER_ATTACHMENT = 800
_NOT_COUNTED_AS_JSON = ("role", "content", PROVIDER_STATE)
_INLINE_DATA = (re.compile(rb";base64,[A-Za-z0-9+/=]+"), re.compile(rb'"data": ?"[A-Za-z0-9+/=]+'))
"""Two patterns, since one that begins with plain text is searched for many times faster."""
_CACHE_COUNTS = {
    "cached_tokens": ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens", "num_cached_tokens"),
    "cache_write_tokens": ("cache_write_tokens", "cache_creation_input_tokens"),
}
"""The names that providers have for each, in `usage` or in its details."""
_CACHE_NAMES = frozenset(name for names in _CACHE_COUNTS.values() for name in names)
_CACHE_NAMES_IN_DETAILS = _CACHE_NAMES - _CACHE_COUNTS.keys()


def estimate(text: str) -> int:
    """About 3.5 ASCII characters make a token, and any other character is about one."""
    plain = len(text) if text.isascii() else len(text.encode("ascii", "ignore"))
    return int(plain / 3.5) + len(text) - plain + 1


def estimate_json(value: Any) -> int:
    return estimate(msgspec.json.encode(value).decode())


def estimate_message(message: Message) -> int:
    """An image costs what it costs, however long its base64 is."""
    if isinstance(content := message.get("content"), str):
        tokens = _PER_MESSAGE + estimate(content)
    else:
        tokens = _PER_MESSAGE + estimate(text_of(message)) + _PER_ATTACHMENT * len(attachments_of(message))
    if len(message) > 2:
        tokens += estimate_json([value for name, value in message.items() if name not in _NOT_COUNTED_AS_JSON])
        if state := ProviderState.of(message):
            tokens += state.tokens
    return tokens


def estimate_body(body: bytes) -> int:
    """For a request in any API, which the gateway has not read."""
    attachments = 0
    for pattern in _INLINE_DATA:
        body, found = pattern.subn(b"", body)
        attachments += found
    return estimate(body.decode(errors="replace")) + _PER_ATTACHMENT * attachments


def clip(text: str, tokens: int) -> str:
    """The beginning of the text, up to about so many tokens."""
    while text and (size := estimate(text)) > tokens:
        text = text[: min(len(text) - 1, len(text) * tokens // size)]
    return text


def usage_of(prompt_tokens: int, completion_tokens: int) -> Usage:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def usage_in_detail(prompt: Any, completion: Any, *, cached: Any, cache_writes: Any, reasoning: Any) -> Usage | None:
    """From a provider's counts, any of which may be missing. The details are parts of the first two."""
    usage: Usage = {"prompt_tokens": prompt, "completion_tokens": completion}
    details = {"cached_tokens": cached, "cache_write_tokens": cache_writes}
    if given := {name: count for name, count in details.items() if isinstance(count, int)}:
        usage["prompt_tokens_details"] = given
    if isinstance(reasoning, int):
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return reported_usage(usage)


def detail_of(usage: Any, group: str, name: str) -> int | None:
    """A count such as `prompt_tokens_details.cached_tokens`, if it is there."""
    details = usage.get(group)
    count = details.get(name) if isinstance(details, dict) else None
    return count if isinstance(count, int) else None


def reported_usage(usage: Any) -> Usage | None:
    """What a provider reported, with the three counts always there. None where it reported nothing of use."""
    if not isinstance(usage, dict):
        return None
    prompt = usage.get("prompt_tokens")
    completion = usage.get("completion_tokens")
    total = usage.get("total_tokens")
    if not isinstance(prompt, int) or prompt < 0:
        prompt = 0
    if not isinstance(completion, int) or completion < 0:
        completion = 0
    if not isinstance(total, int) or total <= 0:
        total = prompt + completion
    if not total:
        return None
    if not (prompt or completion):  # some embedders and rerankers give only a total
        prompt = total
    elif total > prompt + completion:  # some providers count the reasoning only in the total
        completion = total - prompt
    counted: Usage = usage | {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}
    details = usage.get("prompt_tokens_details")
    if not isinstance(details, dict):
        details = {}
    if not (_CACHE_NAMES.isdisjoint(usage) and _CACHE_NAMES_IN_DETAILS.isdisjoint(details)):
        counted["prompt_tokens_details"] = details | cache_counts(usage, details)
    return counted


def cache_counts(usage: dict[str, Any], details: dict[str, Any]) -> dict[str, int]:
    """The tokens that were read from the provider's cache and written to it, under OpenAI's names."""
    counts = {}
    for ours, names in _CACHE_COUNTS.items():
        given = [place[name] for place in (details, usage) for name in names if isinstance(place.get(name), int)]
        if given:
            counts[ours] = next(filter(None, given), 0)
    return counts


def add_usage(total: Usage, usage: Usage) -> None:
    """Add one step's usage to a turn's, details included."""
    for name, value in usage.items():
        if type(value) in _NUMBERS:
            earlier = total.get(name, 0)
            if type(earlier) is not dict:
                total[name] = earlier + value
        elif isinstance(value, dict):
            details = total.setdefault(name, {})
            if isinstance(details, dict):
                add_usage(details, value)
