"""Filling the registry: the built-in tools, the plugins' and the program's own."""

import inspect
import logging
from collections.abc import Iterable
from contextlib import AsyncExitStack
from difflib import get_close_matches
from functools import partial

from gateway.common.patterns import is_glob
from gateway.common.redaction import Secrets
from gateway.common.secret_key import SecretKey
from gateway.config import Config, PluginSettings
from gateway.errors import ConfigError
from gateway.executor import Plugin, Plugins, ToolRegistry, loading
from gateway.executor.attachments import Attachments
from gateway.executor.credentials import Credentials
from gateway.executor.links import Links
from gateway.executor.plugins import invoke
from gateway.store import Store
from gateway.tools.calculator import calculator
from gateway.tools.current_time import current_time
from gateway.tools.data_analysis import DataAnalysis, DataAnalysisSettings
from gateway.tools.files import FileList, FileRead, FileWrite
from gateway.tools.http_request import HttpRequest, HttpRequestSettings
from gateway.tools.mcp import McpServers
from gateway.tools.openapi import OpenApiSource
from gateway.tools.python_exec import PythonExec, PythonExecSettings
from gateway.tools.web_search import WebSearch, WebSearchSettings
from gateway.toolspec import Tool

log = logging.getLogger("toolway")

TOOL_SETTINGS = {
    "python_exec": PythonExecSettings,
    "data_analysis": DataAnalysisSettings,
    "web_search": WebSearchSettings,
    "http_request": HttpRequestSettings,
}
"""The built-in tools that have options of their own."""


def add_built_in(registry: ToolRegistry, config: Config, secrets: Secrets) -> None:
    quota = config.limits.workspace_bytes
    tools: list[Tool] = [
        calculator,
        current_time,
        FileRead(quota),
        FileWrite(quota),
        FileList(quota),
        PythonExec(registry.settings("python_exec", PythonExecSettings), quota),
        DataAnalysis(registry.settings("data_analysis", DataAnalysisSettings), quota),
        WebSearch(registry.settings("web_search", WebSearchSettings)),
    ]
    http = registry.settings("http_request", HttpRequestSettings)
    secrets.add(http.secrets())
    if http.allow_hosts:
        tools.append(HttpRequest(http))
    elif registry.policy(HttpRequest.name).enabled:
        log.warning("http_request is enabled, but stays off until tools.http_request.allow_hosts is set")
    for tool in tools:
        registry.add(tool)


async def add_own(
    registry: ToolRegistry,
    plugins: Plugins,
    config: Config,
    given: Iterable[Tool | Plugin | str | type[Tool] | type[Plugin]],
) -> None:
    """Load and start the configuration's plugins and then the program's, and register all their tools."""
    found = [each for entry in config.plugin_list for each in loading.load(entry)]
    for each in given:
        if isinstance(each, str):
            found += loading.load(PluginSettings(source=each))
        elif inspect.isclass(each) or isinstance(each, Plugin):
            found.append(loading.prepare(each, PluginSettings(source=getattr(each, "__name__", type(each).__name__))))
        else:
            found.append(each)
    await plugins.start(list({id(each): each for each in found if isinstance(each, Plugin)}.values()))
    for tool in loading.instances([each for each in found if not isinstance(each, Plugin)] + plugins.tools):
        registry.add(tool)


async def start(registry: ToolRegistry, config: Config, stack: AsyncExitStack) -> None:
    sources = [*config.mcp_servers, *config.openapi]
    may_be_absent = [*TOOL_SETTINGS, "knowledge_search", *(f"{source}__*" for source in sources)]
    registry.check_options(may_be_absent, list(TOOL_SETTINGS))
    for listing in registry:
        try:
            await invoke(listing.tool.start)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"The tool {listing.name!r} failed to start: {error!r}") from error
        stack.push_async_callback(invoke, listing.tool.close)


async def start_sources(registry: ToolRegistry, config: Config, stack: AsyncExitStack) -> McpServers:
    apis = OpenApiSource(config.openapi, registry, partial(_check_operation_options, config, registry))
    mcp = McpServers(config.mcp_servers, registry)
    for source in (apis, mcp):
        registry.sources.append(source)
        stack.push_async_callback(source.close)
        await source.start()
    return mcp


def _check_operation_options(config: Config, registry: ToolRegistry, api: str, operations: list[str]) -> None:
    """With its name misspelt under `tools`, a refund would run without its approval."""
    if api in config.mcp_servers:  # whose tools have the same prefix, and may come later
        return
    for name in config.tools:
        if name.startswith(f"{api}__") and not (is_glob(name) or name in operations or name in registry):
            nearest = get_close_matches(name, operations, n=1)
            advice = f" Did you mean {nearest[0]}?" if nearest else ""
            raise ConfigError(f"tools.{name} names no operation of openapi.{api}.{advice}")


def credentials_and_attachments(config: Config, store: Store) -> tuple[Credentials, Attachments]:
    """The two parts of the executor that need the secret key."""
    key = SecretKey(config.secret_key, config.data_dir / "secret.key")
    links = Links(key, config.workspaces.absolute(), config.limits.link_seconds, config.public_url)
    return Credentials(store, key), Attachments(config.limits.workspace_bytes, links)
