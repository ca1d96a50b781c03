"""Whether the upstreams, the stores and the MCP servers answer this process."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Literal

from gateway.api.services import Services
from gateway.dashboard import figures
from gateway.errors import GatewayError, UnavailableError
from gateway.records.ledger.rows import ModelCallRecord
from gateway.upstream import Upstream

_PROBE_EVERY_SECONDS = 30
_PATIENCE_SECONDS = 0.5
_SAME_TIME_SECONDS = 10
_CALL_COUNTS_FOR_SECONDS = 900
_CLIENTS_FAULTS = (400, 413, 422)
_OUTAGES = (None, 502, 503, 504, 529)
_OF_THE_ACCOUNT = (401, 402, 403, 429)

State = Literal["up", "down", "waiting", "unsure"]


@dataclass
class Dependency:
    name: str
    kind: str
    state: State
    detail: str
    looked_at: float = field(default_factory=time.time)
    failed_at: float = 0
    """When a probe last found it down."""


class HealthCheck:
    """However many pages are open, an upstream is asked only now and then, and no page waits long for it."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._upstreams: dict[Upstream, Dependency] = {}
        self._probe_at = 0.0

    async def parts(self) -> list[Dependency]:
        services = self._services
        if list(self._upstreams) != list(services.models):  # at first, and after a reload
            self._upstreams = {
                each: Dependency(each.name, "Upstream", "waiting", "Asking…") for each in services.models
            }
            self._probe_at = 0
        if self._upstreams and monotonic() >= self._probe_at:
            self._probe_at = monotonic() + _PROBE_EVERY_SECONDS
            probes = [services.background.start(self._probe(*each)) for each in self._upstreams.items()]
            await asyncio.wait(probes, timeout=_PATIENCE_SECONDS)
        parts = [*map(self._with_last_call, self._upstreams.values()), await self._store(), await self._ledger()]
        if services.knowledge:
            status = services.knowledge.status()
            state: State = "up" if status.state == "ready" else "waiting"
            if status.error:
                state = "down"
            detail = status.error or f"{status.state.capitalize()}; documents: {figures.count(status.documents)}"
            parts.append(Dependency("Qdrant", "Knowledge index", state, services.secrets.redact(detail)))
        for server in services.mcp.status():
            detail = services.secrets.redact(server.error or f"Tools: {server.tools}")
            parts.append(Dependency(server.name, "MCP server", "up" if server.connected else "down", detail))
        return parts

    async def _probe(self, upstream: Upstream, part: Dependency) -> None:
        started = monotonic()
        try:
            await upstream.models()
        except GatewayError as error:
            if error.status in (404, 405):
                part.state = "unsure"
                part.detail = f"Answered {error.status} when asked for its models. Check its base_url."
            else:
                part.state = "down"
                part.detail = error.message
                part.failed_at = time.time()
        else:
            part.state = "up"
            part.detail = f"Listed its models in {figures.duration(monotonic() - started)}"
        part.looked_at = time.time()

    def _with_last_call(self, probed: Dependency) -> Dependency:
        """A real request says more than a list of models: a provider may list them for a key that has no credit."""
        ended, call = self._services.ledger.latest_call(probed.name)
        if call is None or ended < time.time() - _CALL_COUNTS_FOR_SECONDS or _is_clients_fault(call, probed):
            return probed
        if call.failed and _has_come_back(probed, call, ended):
            return replace(probed, detail=f"{probed.detail}. Before that, a call failed: {call.message or call.error}")
        if call.failed:
            detail = f"Its last call, for {call.model or 'no model'}, failed: {call.message or call.error}"
            return Dependency(probed.name, probed.kind, "down", detail, ended)
        if probed.state == "down" and probed.looked_at > ended:
            return probed
        detail = f"Its last call was answered in {figures.duration(call.duration_ms / 1000)}"
        return Dependency(probed.name, probed.kind, "up", detail, ended)

    async def _ledger(self) -> Dependency:
        status = await self._services.ledger.status()
        detail = status.problem or f"Records waiting: {figures.count(status.waiting)}"
        return Dependency(status.database, "Ledger", "down" if status.problem else "up", detail)

    async def _store(self) -> Dependency:
        store = self._services.store
        started = monotonic()
        name = type(store).__name__.removesuffix("Store").replace("Sqlite", "SQLite")
        try:
            await store.get("health", "ping")
        except UnavailableError as error:
            return Dependency(name, "Store", "down", error.message)
        return Dependency(name, "Store", "up", f"Answered in {figures.duration(monotonic() - started)}")


def _is_clients_fault(call: ModelCallRecord, probed: Dependency) -> bool:
    """A 404 is for a mistyped model, unless the list of models gets one too."""
    if call.status in _CLIENTS_FAULTS or call.error == "model_not_found":
        return True
    return call.status == 404 and probed.state != "unsure"


def _has_come_back(probed: Dependency, call: ModelCallRecord, ended: float) -> bool:
    """Whether a probe outweighs this failed call. One made at the same time as a 500 shows only that lists work."""
    if probed.state != "up" or probed.looked_at <= ended:
        return False
    if call.status in _OUTAGES or probed.failed_at > ended - _PROBE_EVERY_SECONDS:
        return True
    return call.status not in _OF_THE_ACCOUNT and probed.looked_at > ended + _SAME_TIME_SECONDS
