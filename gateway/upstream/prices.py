"""What a call costs: as the provider reports it, or by the upstream's `prices`, or by the table of genai-prices.

What a reply may report, and what that costs where the table has a rate:

- `service_tier`, or Claude's `speed`: that tier's rates. A stream that is cut before it says so pays for the tier that
  was asked for.
- Cache hits, also as `prompt_cache_hit_tokens`, `cached_tokens`, `num_cached_tokens` or `cache_read_input_tokens`: the
  rate for cached input.
- Cache writes for an hour, or for OpenAI's 12 hours: twice the input.
- The provider's web and file searches: the rate for each.
- Audio, image and video tokens: their own rates.
- Claude's `iterations`: a compaction, an advisor, or a model that declined: each at its model's rates. Their tokens
  count too.
"""

import asyncio
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from msgspec import Struct
from yarl import URL

from gateway.common.patterns import matches
from gateway.config.upstreams import PriceSettings
from gateway.core.tokens import Usage
from gateway.dialects.costs import STANDARD_TERMS, Receipt, Terms
from gateway.upstream.providers import MOST_MODELS, OLLAMA_TAG, is_on_this_machine
from gateway.upstream.rates import Price, Tokens

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_LONGEST_NAME = 200
_BEDROCK_PREFIX = re.compile(r"([a-z-]+\.)+(?=[a-z])")
_ONLY_AS_A_SERVICE = re.compile(
    r"claude|gemini|grok|gpt-(?!oss)|^o\d|^text-embedding-(3|ada)|^deepseek-(chat|reasoner|flash)$|-latest$"
)
"""Names that no downloaded model has. On this machine, only a proxy can serve them."""


class Charge(Struct, frozen=True):
    usd: float | None
    """None where no price is known."""
    saved_usd: float | None
    """What the provider's prompt cache took off the price. It is negative for a call that paid to fill it."""


class Prices:
    """Those of one upstream."""

    def __init__(self, own: Mapping[str, PriceSettings], url: str) -> None:
        self._own = own
        self._url = url
        self._is_on_this_machine = is_on_this_machine(URL(url))
        self._providers: list[Provider] = []
        self._known: dict[tuple[str, Terms], Price | None] = {}
        self._minute = 0

    async def of(self, model: str, terms: Terms = STANDARD_TERMS) -> Price | None:
        minute = int(time.time() // 60)
        if minute != self._minute or len(self._known) > MOST_MODELS:  # some prices change with the time of day
            self._known = {}
            self._minute = minute
        wanted = model[:_LONGEST_NAME], terms
        if wanted not in self._known:
            price = await self._look_up(*wanted)
            self._known[wanted] = price
        return self._known[wanted]

    async def charge(self, usage: Usage, receipt: Receipt, asked_for: str, answered_by: str | None) -> Charge:
        """The name that answered serves where the other is an alias, as on Azure."""
        usd = saved = None
        if price := await self._first_of(receipt.terms, receipt.fallback_model(), asked_for, answered_by):
            tokens = Tokens.of(usage)
            usd = price.of(tokens, receipt)
            if tokens.read or tokens.written:
                saved = price.of(Tokens(tokens.prompt, tokens.output), receipt) - usd
            elif "prompt_tokens_details" in usage:
                saved = 0.0
            for call in receipt.side_calls():
                its_price = await self._first_of(call.receipt.terms, call.model, asked_for, answered_by) or price
                usd += its_price.of(Tokens.of(call.usage), call.receipt)
        return Charge(_as_reported(receipt, usd), saved)

    async def window_of(self, model: str) -> int | None:
        """The table has that too."""
        name = model[:_LONGEST_NAME].lower()
        found = None if self._is_local(name) else await self._in_the_table(name)
        return found.context_window if found else None

    async def _first_of(self, terms: Terms, *models: str | None) -> Price | None:
        for model in dict.fromkeys(filter(None, models)):
            if price := await self.of(model, terms):
                return price
        return None

    async def _look_up(self, model: str, terms: Terms) -> Price | None:
        own = self._configured(model)
        if own and self._is_local(model.lower()):
            return Price(None, own)
        context = {name: value for name, value in terms._asdict().items() if value}
        found = await self._in_the_table(model.lower())
        listed = found.get_prices(datetime.now(UTC), context) if found else None
        if own:
            return Price(listed, own)
        if listed is None or (listed.input_mtok is None and any(vars(listed).values())):  # it is not sold by the token
            return None
        return Price(listed)

    def _configured(self, model: str) -> PriceSettings | None:
        for name in _names_of(model):
            by_glob = (rates for pattern, rates in self._own.items() if matches([pattern], name))
            if rates := self._own.get(name) or next(by_glob, None):
                return rates
        return None

    async def _in_the_table(self, model: str) -> "ModelInfo | None":
        self._providers = self._providers or await asyncio.to_thread(_load_table)
        for seller, name in self._offers(model):
            if found := seller.find_model(name, all_providers=self._providers):
                return found
        return None

    def _offers(self, model: str) -> "Iterator[tuple[Provider, str]]":
        """Who may sell the model, and under which name, best first.

        At an address that the table does not know, such as a proxy's, a model costs what its maker asks. So does one
        whose name has its maker's before it, where the reseller's own list lacks it.
        """
        names = _names_of(model)
        sellers = [each for each in self._providers if re.match(each.api_pattern, self._url)]
        for name in names:
            yield from ((seller, name) for seller in sellers)
        if not sellers and self._is_local(model):
            return
        for name in names[1:] if sellers else names:
            if _BEDROCK_PREFIX.match(name):
                yield from ((each, name) for each in self._providers if each.id == "aws")
            yield from (
                (each, name) for each in self._providers if each.model_match and each.model_match.is_match(name)
            )
            yield from ((each, name) for each in self._providers if each.id == "openai")  # some match no pattern

    def _is_local(self, model: str) -> bool:
        if OLLAMA_TAG.search(model):
            return True
        return self._is_on_this_machine and not _ONLY_AS_A_SERVICE.search(model.rpartition("/")[2])


def _as_reported(receipt: Receipt, by_rates: float | None) -> float | None:
    reported = receipt.reported_cost()
    if not receipt.is_own_key:
        return by_rates if reported is None else reported
    at_the_provider = receipt.cost_on_own_key() or by_rates
    return None if at_the_provider is None else at_the_provider + (reported or 0)


def _names_of(model: str) -> list[str]:
    """The name, and what is left of it without `models/`, `google/`, `us.anthropic.` and the like."""
    last = model.rpartition("/")[2]
    prefix = _BEDROCK_PREFIX.match(last)
    bare = last[prefix.end() :] if prefix else last
    return list(dict.fromkeys([model, model.split("/", 1)[-1], last, bare]))


def _load_table() -> "list[Provider]":
    from genai_prices.data import providers

    return providers
