"""Which models' names may be labels. A client can send any text as a name, and some providers answer to any."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from gateway.common.patterns import is_glob
from gateway.errors import GatewayError

if TYPE_CHECKING:
    from gateway.config import AgentSettings, Config
    from gateway.upstream import Upstreams

OTHER = "other"
MOST_LEARNT = 100

_ASK_EVERY_SECONDS = 600


class ModelLabels:
    """The names in the configuration, and the first `MOST_LEARNT` in use that their upstream lists."""

    def __init__(self, config: "Config", upstreams: "Upstreams") -> None:
        self._upstreams = upstreams
        self._known: set[str | None] = {"", "agent"}
        self._room = len(self._known) + MOST_LEARNT
        self.add_agents(config.agents)
        self._add_configured()
        self._listed: set[str] = set()
        self._ask_at: dict[str, float] = {}

    def of(self, model: str) -> str:
        if model in self._listed and len(self._known) < self._room:
            self._known.add(model)
        return model if model in self._known else OTHER

    def add_agents(self, agents: "Mapping[str, AgentSettings]") -> None:
        self._add({*agents, *(agent.model for agent in agents.values())})

    async def learn(self, answered: Iterable[tuple[str, str]]) -> None:
        """Ask for the list of each upstream that has answered to a name that we do not know."""
        self._add_configured()
        unsure = {upstream for upstream, model in answered if self.of(model) == OTHER}
        for upstream in self._upstreams:
            if upstream.name in unsure and monotonic() >= self._ask_at.get(upstream.name, 0):
                self._ask_at[upstream.name] = monotonic() + _ASK_EVERY_SECONDS
                with suppress(GatewayError):
                    self._listed.update(model["id"] for model in await upstream.models())

    def _add_configured(self) -> None:
        """Again and again, since the upstreams can be reloaded."""
        for upstream in self._upstreams:
            self._add({upstream.settings.default_model, *(m for m in upstream.settings.models if not is_glob(m))})

    def _add(self, named: set[str | None]) -> None:
        self._room += len(named - self._known)
        self._known |= named
