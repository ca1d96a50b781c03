"""All the upstreams: which of them serve a model, and the calls that go to them."""

import asyncio
import hashlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from gateway.common.patterns import is_glob, matches
from gateway.common.redaction import Secrets
from gateway.common.tasks import Background
from gateway.config import Limits, UpstreamSettings
from gateway.core.messages import Message
from gateway.core.prompt import Prompt
from gateway.core.tokens import Usage, estimate_json
from gateway.errors import BadRequestError, GatewayError, NotFoundError, UnavailableError
from gateway.executor.plugins import Plugins
from gateway.identity import Bill
from gateway.records import Recorder
from gateway.upstream.call import ModelCall
from gateway.upstream.client import Upstream
from gateway.upstream.listing import LISTING_SECONDS
from gateway.upstream.pools import Affinity, Placement
from gateway.upstream.route import Route, Stop

log = logging.getLogger("toolway")

_ANYWHERE = Affinity(lambda: os.urandom(8).hex())


class Upstreams:
    """The model client."""

    def __init__(
        self, settings: Sequence[UpstreamSettings], limits: Limits, secrets: Secrets, recorder: Recorder | None = None
    ) -> None:
        self.plugins: Plugins | None = None
        """Set where one of them has `before_model`."""
        self._limits = limits
        self._secrets = secrets
        self._recorder = recorder or Recorder()
        self._placement = Placement()
        self._retiring = Background()
        self._retired: list[Upstream] = []
        self._upstreams: dict[str, Upstream] = {}
        self.replace(settings)

    def __iter__(self) -> Iterator[Upstream]:
        return iter(self._upstreams.values())

    def replace(self, settings: Sequence[UpstreamSettings]) -> None:
        """Calls that have begun finish with the upstreams that they had. After a `ConfigError`, nothing has changed."""
        self._secrets.add(secret for each in settings for secret in each.secrets())
        fresh = {each.name: Upstream(each, self._limits, self._secrets) for each in settings}
        for upstream in self:
            self._retired.append(upstream)
            self._retiring.start(self._retire(upstream))
        self._upstreams = fresh

    async def close(self) -> None:
        await self._retiring.close()
        for upstream in (*self._retired, *self):
            await upstream.close()

    def first(self) -> Upstream:
        if upstream := next(iter(self), None):
            return upstream
        raise UnavailableError(
            "No model is configured. Set LLM_BASE_URL, LLM_API_KEY and LLM_MODEL, or start with --local.",
            code="no_upstream",
            headers={"x-should-retry": "false"},
        )

    def named(self, name: str) -> Upstream | None:
        return self._upstreams.get(name)

    def default_model(self) -> str:
        for upstream in self:
            if upstream.settings.default_model:
                return upstream.settings.default_model
        self.first()
        raise BadRequestError("There is no default model. Name one, or set LLM_MODEL or default_model.", param="model")

    def serving(self, model: str) -> Upstream:
        if upstream := self._first_serving(model):
            return upstream
        self.first()
        raise NotFoundError(f"No upstream serves the model {model[:200]!r}.", param="model", code="model_not_found")

    def speaks(self, model: str, api: str) -> bool:
        """Whether the model's first upstream does."""
        upstream = self._first_serving(model)
        return upstream is not None and api in upstream.apis

    def first_api(self, model: str) -> str:
        """The one that the gateway's own calls to this model try first."""
        return self.serving(model).habits_of(model).apis[0]

    def call(self, model: str, deadline: float, bill: Bill | None = None, affinity: Affinity = _ANYWHERE) -> ModelCall:
        """A call that may go to any member of the model's pool, and then to their fallbacks."""
        return ModelCall(self._route(model, deadline, affinity), bill, self._recorder, self.plugins)

    def call_along(self, route: Route, bill: Bill) -> ModelCall:
        """A call that goes on from where another has got to."""
        return ModelCall(route, bill, self._recorder, self.plugins)

    def call_other_path(
        self, model: str | None, deadline: float, bill: Bill, *, stateless: bool, at: str | None = None
    ) -> ModelCall:
        """Another provider's vectors are no substitute, so this never falls back. Stored things, such as files, are
        one member's alone. A request that names no model goes to the first upstream."""
        upstream = self.named(at or "") or (self.serving(model) if model else self.first())
        members = self._members(upstream, model) if model and stateless else [upstream]
        stops = [Stop(each, model or "") for each in self._placement.order(members, os.urandom(8), None)]
        return ModelCall(Route(stops, deadline), bill, self._recorder, self.plugins, operation="relay")

    async def complete(
        self, messages: list[Message], model: str | None = None, *, timeout: float | None = None, **fields: Any
    ) -> tuple[str, Usage]:
        """Ask for one plain answer, with no tools, and return its text and usage. In a request, its caller pays."""
        bill = Bill.of_this_task()
        deadline = time.monotonic() + (timeout or self._limits.turn_seconds)
        call = self.call(model or self.default_model(), deadline, bill)
        tools = [msgspec.Raw(msgspec.json.encode(tool)) for tool in fields.get("tools") or ()]
        prompt = Prompt(
            messages, fields, tools, fields.get("tool_choice"), tokens=estimate_json(messages), is_one_off=True
        )
        try:
            answered = await call.ask(prompt)
        finally:
            if bill:
                await bill.settle()
        assert call.usage
        return answered.reply.text, call.usage

    async def models(self) -> list[dict[str, Any]]:
        """Every upstream's models. One that is down is listed by the names in its settings."""
        listings = await asyncio.gather(*map(self._listing, self))
        merged: dict[str, dict[str, Any]] = {}
        for upstream, listing in zip(self, listings, strict=True):
            named = [upstream.settings.default_model, *(m for m in upstream.settings.models if not is_glob(m))]
            for model in (*listing, *({"id": name} for name in named if name)):
                if self._first_serving(model["id"]) is upstream:
                    given = {name: value for name, value in model.items() if value is not None}
                    merged.setdefault(model["id"], {"object": "model", "created": 0, "owned_by": upstream.name} | given)
        return list(merged.values())

    async def _listing(self, upstream: Upstream) -> list[dict[str, Any]]:
        try:
            return await upstream.models()
        except GatewayError as error:
            log.warning("%s", error.message)
            return []

    async def _retire(self, upstream: Upstream) -> None:
        await asyncio.sleep(self._limits.turn_seconds + LISTING_SECONDS)
        self._retired.remove(upstream)
        await upstream.close()

    def _first_serving(self, model: str) -> Upstream | None:
        for upstream in self._upstreams.values():
            if matches(upstream.settings.models, model):
                return upstream
        return next((upstream for upstream in self if upstream.settings.default_model == model), None)

    def _members(self, upstream: Upstream, model: str) -> list[Upstream]:
        """The upstream, and the others of its pool that serve the model."""
        pool = upstream.settings.pool
        if pool is None:
            return [upstream]
        return [each for each in self if each is upstream or (each.settings.pool == pool and each.serves(model))]

    def _route(self, model: str, deadline: float, affinity: Affinity) -> Route:
        """No upstream is on it twice."""
        first = self.serving(model)
        if not (first.settings.pool or first.settings.fallback):
            return Route([Stop(first, model)], deadline)
        upstream: Upstream | None = first
        stops: list[Stop] = []
        conversation = b""
        while upstream:
            visited = {stop.upstream.name for stop in stops}
            members = [each for each in self._members(upstream, model) if each.name not in visited]
            fallbacks = [each.settings.fallback for each in members]
            if len(members) > 1:
                conversation = conversation or hashlib.sha256(affinity.key().encode()).digest()
                members = self._placement.order(members, conversation, affinity.last_upstream)
            stops += [Stop(each, model, is_fallback=bool(visited)) for each in members]
            visited.update(each.name for each in members)
            upstream = next((self._upstreams[name] for name in fallbacks if name and name not in visited), None)
            model = (upstream and upstream.settings.default_model) or model
        remembers = conversation and affinity is not _ANYWHERE
        return Route(stops, deadline, partial(self._placement.note_move, conversation) if remembers else None)
