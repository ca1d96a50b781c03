"""The parts of a running gateway, as the routes and the dashboard are handed them."""

import asyncio
from dataclasses import dataclass, field

from gateway.cache import ToolCallCache
from gateway.common.redaction import Secrets
from gateway.common.redis_link import RedisLink
from gateway.common.tasks import Background
from gateway.config import Config
from gateway.executor import Plugins, ToolExecutor, ToolRegistry, Waits
from gateway.executor.credentials import Credentials
from gateway.executor.definitions import Definitions
from gateway.executor.links import Links
from gateway.executor.sign_ins import SignIns
from gateway.identity import Access
from gateway.records import Recorder
from gateway.records.ledger import Ledger
from gateway.records.metrics import Metrics
from gateway.runs import Agent, Engine
from gateway.runs.background import BackgroundRuns
from gateway.runs.gate import Gate
from gateway.runs.users import Erasures
from gateway.session import SessionManager
from gateway.store import Store
from gateway.tools.mcp import McpServers
from gateway.upstream import Upstreams
from retrieval import KnowledgeBase


@dataclass(kw_only=True, repr=False)
class Services:
    config: Config
    agent: Agent
    sessions: SessionManager
    store: Store
    cache: ToolCallCache
    registry: ToolRegistry
    plugins: Plugins
    models: Upstreams
    """The model client."""
    executor: ToolExecutor
    approvals: Waits
    credentials: Credentials
    sign_ins: SignIns
    links: Links
    access: Access
    engine: Engine
    runs: BackgroundRuns
    erasures: Erasures
    mcp: McpServers
    definitions: dict[str, Definitions]
    """By the names of the MCP servers."""
    knowledge: KnowledgeBase | None
    gate: Gate
    redis: RedisLink | None
    secrets: Secrets
    background: Background
    recorder: Recorder
    metrics: Metrics
    ledger: Ledger
    local_start: "asyncio.Task[None] | None"
    """The start of the local model, where there is one. It raises `ConfigError` if that fails."""
    reload_problems: list[str] = field(default_factory=list)
    """What the last SIGHUP could not put into effect."""

    @property
    def starting(self) -> bool:
        task = self.local_start
        return task is not None and (not task.done() or task.cancelled() or task.exception() is not None)
