"""One model's rates, and what a call comes to at them."""

from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from gateway.config.upstreams import PriceSettings
from gateway.core.tokens import MOST_TOKENS, Usage, detail_of
from gateway.dialects.costs import Receipt

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice, TieredPrices

_PLAIN_RATES = {
    "input": "input_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "output": "output_mtok",
}
_MEDIA = ("audio", "image", "video")
_MEDIA_RATES = [f"{side}_{medium}" for side in ("input", "output") for medium in _MEDIA]
_SEARCHES = ("web_searches", "storage_searches")


class Tokens(Struct, frozen=True):
    prompt: int
    output: int
    read: int = 0
    written: int = 0
    """Like `read`, a part of the prompt."""

    @classmethod
    def capped(cls, prompt: int, output: int) -> Self:
        return cls(min(prompt, MOST_TOKENS), min(output, MOST_TOKENS))

    @classmethod
    def of(cls, usage: Usage) -> Self:
        prompt = min(usage["prompt_tokens"], MOST_TOKENS)
        output = min(usage["completion_tokens"], MOST_TOKENS)
        if "prompt_tokens_details" not in usage:
            return cls(prompt, output)
        read = min(max(detail_of(usage, "prompt_tokens_details", "cached_tokens") or 0, 0), prompt)
        written = min(max(detail_of(usage, "prompt_tokens_details", "cache_write_tokens") or 0, 0), prompt - read)
        return cls(prompt, output, read, written)


class Price:
    """The arithmetic of genai-prices costs as much as the rest of a relayed request, so only media go through it."""

    def __init__(self, listed: "ModelPrice | None", own: PriceSettings | None = None) -> None:
        """The operator's `own` rates hold for every token. Searches are no tokens, and stay as they are listed."""
        rates = vars(listed) if listed else {}
        self._listed = listed
        self._tiers = [(-1, own)] if own else _plain_tiers(rates)
        """Each applies to the whole of a call whose prompt is longer than so many tokens. The longest come first."""
        self._media = [] if own else [f"{name}_tokens" for name in _MEDIA_RATES if rates.get(f"{name}_mtok")]
        self._has_long_writes = not own and rates.get("cache_write_mtok") is not None
        self._long_write = rates.get("cache_write_1h_mtok")
        self._per_request = 0.0 if own else _rate_from(rates.get("requests_kcount") or Decimal(0), -1) / 1000
        self._per_search = {
            unit: _rate_from(rate, -1) / 1000 for unit in _SEARCHES if (rate := rates.get(f"{unit}_kcount"))
        }

    def of(self, tokens: Tokens, receipt: Receipt) -> float:
        """In dollars."""
        start, rates = next(tier for tier in self._tiers if tokens.prompt > tier[0])
        usd = self._of_tokens(tokens, rates, receipt)
        if tokens.written and self._has_long_writes:
            # Anthropic's hour and OpenAI's twelve hours both cost twice the input. The table does not always have that.
            rate = _rate_from(self._long_write, start) if self._long_write else 2 * rates.input
            usd += min(receipt.count("cache_write_1h_tokens"), tokens.written) * (rate - (rates.cache_write or 0)) / 1e6
        for unit, rate in self._per_search.items():
            usd += min(receipt.count(unit), MOST_TOKENS) * rate
        return usd

    def _of_tokens(self, tokens: Tokens, rates: PriceSettings, receipt: Receipt) -> float:
        media = {unit: count for unit in self._media if (count := receipt.count(unit))}
        if media and self._listed:
            with suppress(ValueError):  # the counts contradict each other
                return float(self._listed.calc_price(_units(tokens, media))["total_price"])
        total = (tokens.prompt - tokens.read - tokens.written) * rates.input + tokens.output * rates.output
        total += tokens.read * (rates.input if rates.cached_input is None else rates.cached_input)
        total += tokens.written * (rates.input if rates.cache_write is None else rates.cache_write)
        return total / 1e6 + self._per_request


def _units(tokens: Tokens, media: dict[str, int]) -> dict[str, int]:
    """As genai-prices takes them. A reply does not say which media were cached, so the text is taken to be, first."""
    units = {
        "input_tokens": tokens.prompt,
        "output_tokens": tokens.output,
        "cache_read_tokens": tokens.read,
        "cache_write_tokens": tokens.written,
        "cache_write_1h_tokens": 0,
    }
    fresh = tokens.prompt - tokens.read - tokens.written
    read = tokens.read
    output = tokens.output
    for medium in _MEDIA:
        given = min(media.get(f"input_{medium}_tokens", 0), fresh + read)
        cached = max(given - fresh, 0)
        made = min(media.get(f"output_{medium}_tokens", 0), output)
        units[f"input_{medium}_tokens"] = given
        units[f"cache_{medium}_read_tokens"] = cached
        units[f"output_{medium}_tokens"] = made
        fresh -= given - cached
        read -= cached
        output -= made
    return units


def _plain_tiers(rates: "dict[str, Decimal | TieredPrices | None]") -> list[tuple[int, PriceSettings]]:
    given = {ours: rate for ours, theirs in _PLAIN_RATES.items() if (rate := rates.get(theirs)) is not None}
    starts = {tier.start for rate in given.values() if not isinstance(rate, Decimal) for tier in rate.tiers}
    tiers = []
    for start in sorted({-1, *starts}, reverse=True):
        at_start = {name: _rate_from(rate, start) for name, rate in given.items()}
        tiers.append((start, PriceSettings(**{"input": 0.0} | at_start)))
    return tiers


def _rate_from(rate: "Decimal | TieredPrices", start: int) -> float:
    if isinstance(rate, Decimal):
        return float(rate)
    return float(next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base))
