"""What SIGHUP reads again. All that it cannot put into effect is said, in the log and on the dashboard."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gateway.assembly import Kit
from gateway.config import Config
from gateway.errors import ConfigError, UnavailableError
from gateway.executor import ToolRegistry
from gateway.tools.knowledge import KnowledgeBaseTool
from gateway.tools.source import BUILT_IN

log = logging.getLogger("toolway")

_RELOADED = ("keys", "roles", "upstreams", "agents", "tools")


class Reloader:
    def __init__(self, kit: Kit, path: Path | None) -> None:
        self._kit = kit
        self._path = path
        self._one_at_a_time = asyncio.Lock()

    async def reload(self) -> None:
        async with self._one_at_a_time:
            try:
                fresh = Config.from_env(self._path)
            except ConfigError as error:
                self._report([f"Nothing was reloaded, and all stays as it was: {error}"])
            else:
                await self.apply(fresh)

    async def apply(self, fresh: Config) -> None:
        """Each part is taken or refused by itself, so that a fault in a tool's options holds up no revocation."""
        kit = self._kit
        kit.secrets.add(fresh.secrets())
        kit.access.keyring.replace(fresh.keys)
        kit.access.keyring.replace_roles(fresh.roles)
        kit.engine.set_agents(fresh.agents)
        kit.metrics.labels.add_agents(fresh.agents)
        reloaded = ["keys", "agents"]
        if kit.config.identity:
            reloaded.append("roles")
        problems = []
        for part, replace in (("upstreams", self._replace_upstreams), ("tools", self._replace_tools)):
            try:
                await replace(fresh)
            except ConfigError as error:
                problems.append(f"The {part} were not reloaded, and stay as they were: {error}")
            else:
                reloaded.append(part)
        if waiting := list(_needing_a_restart(kit.config, fresh)):
            problems.append(f"These changes need a restart: {', '.join(waiting)}")
        self._report(problems)
        log.info("Reloaded the %s", ", ".join(reloaded))

    async def _replace_upstreams(self, fresh: Config) -> None:
        kit = self._kit
        if kit.config.local:
            return
        if fresh.upstreams:
            kit.models.replace(fresh.upstreams)
        elif list(kit.models):
            raise ConfigError("the configuration has none")

    async def _replace_tools(self, fresh: Config) -> None:
        if _changes_a_source(self._kit.config, fresh):
            self._check_no_entry_is_dropped(fresh)
        for name in await self._kit.toolbox.reload(fresh.tools):
            with suppress(UnavailableError):
                await self._kit.cache.clear(name)  # its new settings may refuse what the old ones fetched

    def _check_no_entry_is_dropped(self, fresh: Config) -> None:
        """A source that is taken out runs until the restart, and must not lose its rules meanwhile."""
        toolbox = self._kit.toolbox
        for name in toolbox.options:
            if name not in fresh.tools and toolbox.registry.source_of.get(name) is not BUILT_IN:
                raise ConfigError(
                    f"tools.{name} is taken out, but a plugin, API or MCP server that has changed runs as it was "
                    "until a restart. Restart, or put the entry back."
                )

    def _report(self, problems: list[str]) -> None:
        self._kit.reload_problems = [self._kit.secrets.redact(each) for each in problems]
        for problem in self._kit.reload_problems:
            log.warning("%s", problem)


def _changes_a_source(running: Config, fresh: Config) -> bool:
    """Or takes one out. Adding one does not count."""
    return (
        any(plugin not in fresh.plugin_list for plugin in running.plugin_list)
        or any(server != fresh.mcp_servers.get(name) for name, server in running.mcp_servers.items())
        or any(api != fresh.openapi.get(name) for name, api in running.openapi.items())
    )


def _needing_a_restart(running: Config, fresh: Config) -> Iterator[str]:
    """The names of the settings that differ. Their values may be secrets."""
    for name in Config.__struct_fields__:
        if name not in (*_RELOADED, "local"):
            yield from _differences(name, getattr(running, name), getattr(fresh, name))
    if fresh.local and not running.local:  # the other way round is what --local gives
        yield "local"
    if running.local and fresh.upstreams != running.upstreams:
        yield "upstreams"
    with suppress(ConfigError):  # which has been reported
        if _forbids_knowledge(running) != _forbids_knowledge(fresh):
            yield f"tools.{KnowledgeBaseTool.name}.enabled"


def _differences(name: str, old: object, new: object) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (f"{name}.{entry}" for entry in old | new if old.get(entry) != new.get(entry))
    elif new is not None and (fields := getattr(old, "__struct_fields__", None)):
        yield from (f"{name}.{field}" for field in fields if getattr(old, field) != getattr(new, field))
    elif old != new:
        yield name


def _forbids_knowledge(config: Config) -> bool:
    """The index is opened only at start-up, and its routes stay while it is open."""
    return ToolRegistry(config.tools).policy(KnowledgeBaseTool.name).enabled is False
