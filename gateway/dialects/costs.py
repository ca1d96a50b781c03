"""What the wire says of money: all that a reply reports of its cost, and what a request allows."""

from typing import Any, NamedTuple

import msgspec

from gateway.core.tokens import Usage, cache_counts, detail_of, reported_usage, usage_in_detail

_COST_FIELDS = {"cost": 1.0, "estimated_cost": 1.0, "cost_in_usd_ticks": 1e-10}
"""Fields of `usage`, and what one unit of each is in dollars: OpenRouter's and Perplexity's, DeepInfra's, xAI's."""
_MOST_USD = 1e6
_ASSUMED_OUTPUT_TOKENS = 4096
_LONGEST_TERM = 50
_UNITS = {
    "input_audio_tokens": (
        "prompt_tokens_details.audio_tokens",
        "input_tokens_details.audio_tokens",
        "input_token_details.audio_tokens",
    ),
    "input_image_tokens": ("prompt_tokens_details.image_tokens", "input_tokens_details.image_tokens"),
    "input_video_tokens": ("prompt_tokens_details.video_tokens", "input_tokens_details.video_tokens"),
    "output_audio_tokens": ("completion_tokens_details.audio_tokens", "output_tokens_details.audio_tokens"),
    "output_image_tokens": ("completion_tokens_details.image_tokens", "output_tokens_details.image_tokens"),
    "cache_write_1h_tokens": (
        "cache_creation.ephemeral_1h_input_tokens",
        "input_tokens_details.cache_write_tokens_details.ttl_12h_tokens",  # OpenAI's longer life, at the same rate
        "prompt_tokens_details.cache_write_tokens_details.ttl_12h_tokens",
    ),
    "web_searches": ("server_tool_use.web_search_requests", "prompt_tokens_details.web_search_requests"),
}
"""What has a rate of its own, by its name in genai-prices, and where a `usage` may have its count."""
_PATHS = {unit: [path.split(".") for path in paths] for unit, paths in _UNITS.items()}
_SEARCH_ITEMS = {"web_search_call": "web_searches", "file_search_call": "storage_searches"}
_FREE_ACTIONS = ("open_page", "find_in_page", "find")


class Terms(NamedTuple):
    """What a client can choose that changes the rates."""

    service_tier: str | None = None
    speed: str | None = None


STANDARD_TERMS = Terms()


class Allowance(msgspec.Struct, frozen=True):
    output_tokens: int
    """The most that the model may write, over all of its choices."""
    terms: Terms


class SideCall(NamedTuple):
    """Work that the provider did for a reply, and left out of its counts, such as a compaction."""

    model: str | None
    usage: Usage
    receipt: "Receipt"


class Receipt(msgspec.Struct):
    """What a reply says of its cost, in the provider's own words, in any API."""

    usage: dict[str, Any] = {}
    service_tier: Any = None
    searches: dict[str, int] = {}
    """The Responses API counts none, but has an item for each."""

    @property
    def terms(self) -> Terms:
        return _terms(self.service_tier or self.usage.get("service_tier"), self.usage.get("speed"))

    @property
    def is_own_key(self) -> bool:
        """OpenRouter has used the operator's key at the model's provider, so `cost` is only its own fee."""
        return self.usage.get("is_byok") is True

    def or_else(self, asked: Terms) -> "Receipt":
        """With the terms that were asked for, where the reply has not said."""
        told = self.terms
        usage = self.usage | {"speed": told.speed or asked.speed}
        return Receipt(usage, told.service_tier or asked.service_tier, self.searches)

    def update_usage(self, usage: dict[str, Any]) -> None:
        """A stream's counts are totals so far, so a later one replaces an earlier one, unless it is null or 0."""
        if self.usage:
            usage = usage | self.usage | {name: count for name, count in usage.items() if count}
        self.usage = usage

    def reported_cost(self) -> float | None:
        if self.usage.keys().isdisjoint(_COST_FIELDS):
            return None
        for name, unit in _COST_FIELDS.items():
            cost = self.usage.get(name)
            if isinstance(cost, dict):
                cost = cost.get("total_cost")
            if (usd := _dollars(cost, unit)) is not None:
                return usd
        return None

    def cost_on_own_key(self) -> float | None:
        return _dollars(_at(self.usage, ["cost_details", "upstream_inference_cost"]))

    def count(self, unit: str) -> int:
        for path in _PATHS.get(unit, ()):
            if path[0] in self.usage and isinstance(count := _at(self.usage, path), int) and count > 0:
                return count
        return self.searches.get(unit, 0)

    def count_searches(self, output: Any) -> None:
        """From the items of a response."""
        self.searches = {}
        for item in output if isinstance(output, list) else ():
            unit = _SEARCH_ITEMS.get(str(_at(item, ["type"])))
            if unit and item.get("status") != "failed" and _at(item, ["action", "type"]) not in _FREE_ACTIONS:
                self.searches[unit] = self.searches.get(unit, 0) + 1

    def fallback_model(self) -> str | None:
        """The model that answered, where Anthropic has handed the request on to another."""
        if "iterations" not in self.usage:
            return None
        for each in self._iterations():
            if each.get("type") == "fallback_message":
                return _model_of(each)
        return None

    def side_calls(self) -> list[SideCall]:
        """Anthropic's counts are those of the answering model's messages alone."""
        if "iterations" not in self.usage:
            return []
        calls = []
        fallback = self.fallback_model()
        for each in self._iterations():
            was_declined = fallback is not None and _model_of(each) != fallback
            is_counted = each.get("type") in ("message", "fallback_message") and not was_declined
            if not is_counted and (usage := read_messages_usage(each)):
                speed = None if each.get("type") == "advisor_message" else self.usage.get("speed")
                calls.append(SideCall(_model_of(each), usage, Receipt({"speed": speed} | each)))
        return calls

    def _iterations(self) -> list[dict[str, Any]]:
        given = self.usage.get("iterations")
        return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


class _Asked(msgspec.Struct):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    n: int | None = None
    service_tier: Any = None
    speed: Any = None


_ASKED = msgspec.json.Decoder(_Asked)


def allowance(body: bytes | None) -> Allowance:
    """Of a request in any API."""
    try:
        asked = _ASKED.decode(body or b"{}")
    except (ValueError, RecursionError):
        asked = _Asked()
    each = max(asked.max_tokens or 0, asked.max_completion_tokens or 0, asked.max_output_tokens or 0, 0)
    return Allowance((each or _ASSUMED_OUTPUT_TOKENS) * max(asked.n or 1, 1), _terms(asked.service_tier, asked.speed))


def read_messages_usage(usage: dict[str, Any]) -> Usage | None:
    """This API's `input_tokens` leaves out what was read from the cache or written to it."""
    counts = [usage.get(name) for name in ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")]
    in_detail = usage_in_detail(
        sum(count for count in counts if isinstance(count, int)),
        usage.get("output_tokens"),
        cached=counts[1],
        cache_writes=counts[2],
        reasoning=detail_of(usage, "output_tokens_details", "thinking_tokens"),
    )
    return _with_reported_cost(in_detail, usage)


def read_responses_usage(usage: dict[str, Any]) -> Usage | None:
    details = usage.get("input_tokens_details")
    cache = cache_counts(usage, details if isinstance(details, dict) else {})
    in_detail = usage_in_detail(
        usage.get("input_tokens"),
        usage.get("output_tokens"),
        cached=cache.get("cached_tokens"),
        cache_writes=cache.get("cache_write_tokens"),
        reasoning=detail_of(usage, "output_tokens_details", "reasoning_tokens"),
    )
    return _with_reported_cost(in_detail, usage) or reported_usage(usage)


def _with_reported_cost(usage: Usage | None, as_sent: dict[str, Any]) -> Usage | None:
    return usage and usage | {name: as_sent[name] for name in _COST_FIELDS if name in as_sent}


def _terms(service_tier: Any, speed: Any) -> Terms:
    if service_tier is None and speed is None:
        return STANDARD_TERMS
    return Terms(
        service_tier[:_LONGEST_TERM] if isinstance(service_tier, str) else None,
        speed[:_LONGEST_TERM] if isinstance(speed, str) else None,
    )


def _dollars(cost: Any, unit: float = 1.0) -> float | None:
    return cost * unit if isinstance(cost, int | float) and 0 <= cost <= _MOST_USD / unit else None


def _model_of(iteration: dict[str, Any]) -> str | None:
    model = iteration.get("model")
    return model if isinstance(model, str) else None


def _at(value: Any, path: list[str]) -> Any:
    for name in path:
        if not isinstance(value, dict):
            return None
        value = value.get(name)
    return value
