"""The parts that turns are run with."""

from dataclasses import dataclass, field

from gateway.config import DEFAULT_AGENT, AgentSettings, Config
from gateway.executor import ToolExecutor
from gateway.identity import Access
from gateway.prefetch import Prefetcher
from gateway.records import Recorder
from gateway.runs.repeats import TurnedAway
from gateway.runs.responses import StoredResponses
from gateway.session import SessionManager
from gateway.store import Store
from gateway.upstream import Upstreams


@dataclass(kw_only=True)
class Engine:
    config: Config
    access: Access
    executor: ToolExecutor
    prefetcher: Prefetcher
    upstreams: Upstreams
    sessions: SessionManager
    store: Store
    recorder: Recorder
    agents: dict[str, AgentSettings] = field(init=False, default_factory=dict)
    responses: StoredResponses = field(init=False)
    turned_away: TurnedAway = field(init=False, default_factory=TurnedAway)

    def __post_init__(self) -> None:
        self.set_agents(self.config.agents)
        self.responses = StoredResponses(self.sessions)

    def set_agents(self, agents: dict[str, AgentSettings]) -> None:
        """In place, since running turns read their agent's permissions there."""
        self.agents.clear()
        self.agents.update({DEFAULT_AGENT: AgentSettings()} | agents)
