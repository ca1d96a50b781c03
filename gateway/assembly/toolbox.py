"""Filling the registry: the built-in tools, the plugins' and the program's own."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from gateway.common.redaction import Secrets
from gateway.config import Config, PluginSettings
from gateway.errors import ConfigError
from gateway.executor import Plugin, Plugins, ToolRegistry, loading, spelling
from gateway.executor.definitions import Definitions
from gateway.executor.plugins import invoke
from gateway.tools.calculator import calculator
from gateway.tools.current_time import current_time
from gateway.tools.data_analysis import DataAnalysis, DataAnalysisSettings
from gateway.tools.files import FileList, FileRead, FileWrite
from gateway.tools.http_request import HttpRequest, HttpRequestSettings
from gateway.tools.mcp import McpServers
from gateway.tools.openapi import Api
from gateway.tools.python_exec import PythonExec, PythonExecSettings
from gateway.tools.web_search import WebSearch, WebSearchSettings
from gateway.toolspec import Tool

log = logging.getLogger("toolway")

TOOL_SETTINGS: dict[str, type[Any]] = {
    "python_exec": PythonExecSettings,
    "data_analysis": DataAnalysisSettings,
    "web_search": WebSearchSettings,
    "http_request": HttpRequestSettings,
}
"""The built-in tools that have options of their own."""
_MAY_BE_OFF = (*TOOL_SETTINGS, "knowledge_search")

Options = Mapping[str, Mapping[str, Any]]
"""The configuration's `tools`."""


class Toolbox:
    """Owns the registry's tools: it makes them, starts them, gives them new options and closes them."""

    def __init__(self, config: Config, secrets: Secrets) -> None:
        self.registry = ToolRegistry(config.tools)
        self._config = config
        self.options: Options = config.tools
        """Those in effect."""
        self._secrets = secrets
        self._started: list[Tool] = []
        self._stack = AsyncExitStack()
        quota = config.limits.workspace_bytes
        for tool in (calculator, current_time, FileRead(quota), FileWrite(quota), FileList(quota)):
            self.registry.add(tool)
        for name in TOOL_SETTINGS:
            if configured := self._configured(name, self.registry):
                self.registry.add(configured)

    async def add_own(self, plugins: Plugins, given: Iterable[Tool | Plugin | str | type[Tool] | type[Plugin]]) -> None:
        """Load and start the configuration's plugins and then the program's, and register all their tools."""
        found = [each for entry in self._config.plugin_list for each in loading.load(entry)]
        for each in given:
            if isinstance(each, str):
                found += loading.load(PluginSettings(source=each))
            elif inspect.isclass(each) or isinstance(each, Plugin):
                source = getattr(each, "__name__", type(each).__name__)
                found.append(loading.prepare(each, PluginSettings(source=source)))
            else:
                found.append(each)
        await plugins.start(list({id(each): each for each in found if isinstance(each, Plugin)}.values()))
        for tool in loading.instances([each for each in found if not isinstance(each, Plugin)] + plugins.tools):
            self.registry.add(tool)

    async def start(self, definitions: Mapping[str, Definitions]) -> McpServers:
        self._check_options(self.registry)
        for listing in self.registry:
            await self._start(listing.tool)
        for name, settings in self._config.openapi.items():
            api = Api(name, settings, self.registry, self._check_operations)
            self.registry.remote_sources.append(api)
            self._stack.push_async_callback(api.close)
            await api.start()
        mcp = McpServers(self._config.mcp_servers, self.registry, definitions, self._config.openapi)
        self._stack.push_async_callback(mcp.close)
        await mcp.start()
        self.registry.remote_sources += mcp.servers
        self._check_guards(self.registry)
        self.registry.check_prefetching()
        return mcp

    async def reload(self, options: Options) -> list[str]:
        """Put new options into effect, or raise `ConfigError` and change nothing.

        A built-in tool whose own settings have changed is made anew, and its name is returned. Calls that have begun
        finish with the old one.
        """
        wanted = ToolRegistry(options)
        remade = {
            name: self._configured(name, wanted)
            for name, kind in TOOL_SETTINGS.items()
            if wanted.settings(name, kind) != self.registry.settings(name, kind)
        }
        draft = self._draft(options, remade)
        self._check_options(draft)
        draft.check_prefetching()
        draft.idle_guards.learn_from(self.registry.idle_guards)
        self._check_guards(draft)
        new = {name: each for name, each in options.items() if name not in self.options}
        for api in self._config.openapi:
            if operations := [name for name in draft.tools if name.startswith(f"{api}__")]:
                spelling.check_operations(new, api, operations)
        for listing in draft:
            if listing.name in remade or listing.name not in self.registry:
                await self._start(listing.tool)
        self.registry.become(self._draft(options, remade))  # afresh, since a server's tools may have changed meanwhile
        self.options = options
        return list(remade)

    async def close(self) -> None:
        await self._stack.aclose()

    def _draft(self, options: Options, remade: Mapping[str, Tool | None]) -> ToolRegistry:
        draft = ToolRegistry(options)
        for tool in {**self.registry.tools, **remade}.values():
            if tool:
                draft.add(tool, self.registry.source_of.get(tool.name))
        return draft

    def _configured(self, name: str, registry: ToolRegistry) -> Tool | None:
        """One of `TOOL_SETTINGS`, with the settings that this registry has for it."""
        quota = self._config.limits.workspace_bytes
        settings = registry.settings(name, TOOL_SETTINGS[name])
        match settings:
            case PythonExecSettings():
                return PythonExec(settings, quota)
            case DataAnalysisSettings():
                how = DataAnalysis.how_to_install()
                if how is None:
                    return DataAnalysis(settings, quota)
                self.registry.how_to_install[name] = how
                if registry.policy(name).enabled:
                    log.warning(how)
            case WebSearchSettings():
                return WebSearch(settings)
            case HttpRequestSettings():
                self._secrets.add(settings.secrets())
                if settings.allow_hosts:
                    return HttpRequest(settings)
                if registry.policy(name).enabled:
                    log.warning("http_request is enabled, but stays off until tools.http_request.allow_hosts is set")
        return None

    async def _start(self, tool: Tool) -> None:
        if any(each is tool for each in self._started):
            return
        try:
            await invoke(tool.start)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"The tool {tool.name!r} failed to start: {error!r}") from error
        self._started.append(tool)
        self._stack.push_async_callback(invoke, tool.close)

    def _check_options(self, registry: ToolRegistry) -> None:
        sources = [*self._config.mcp_servers, *self._config.openapi]
        may_be_absent = [*_MAY_BE_OFF, *(f"{source}__*" for source in sources)]
        if not all(server.prefix for server in self._config.mcp_servers.values()):
            may_be_absent.append("*")
        registry.check_options(may_be_absent, list(TOOL_SETTINGS))

    def _check_operations(self, api: str, operations: list[str]) -> None:
        unmatched = {name: each for name, each in self.options.items() if name not in self.registry.tools}
        spelling.check_operations(unmatched, api, operations)

    def _check_guards(self, registry: ToolRegistry) -> None:
        registry.idle_guards.check(registry.source_of, self.registry.remote_sources, _MAY_BE_OFF)
