"""What `toolway check` tries. Each part is tried apart from the others, so that one fault does not hide the next."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from msgspec.structs import replace

from gateway import knowledge, private
from gateway.assembly import build, open_store, secret_key_of
from gateway.cli.credentials import HOW_TO_OPEN
from gateway.cli.text import NO_MODEL, counted
from gateway.common.patterns import is_glob, matches
from gateway.common.redaction import Secrets
from gateway.common.redis_link import RedisFullError
from gateway.config import Config, UpstreamSettings
from gateway.errors import ConfigError, GatewayError
from gateway.executor import ToolRegistry
from gateway.executor.credentials import Credentials
from gateway.identity import Keyring
from gateway.identity.live_keys import LiveKeys
from gateway.records.ledger import Ledger
from gateway.store import Change, MemoryStore
from gateway.store.redis import UNKNOWN_POLICY
from gateway.tools.data_analysis import DataAnalysis
from gateway.tools.knowledge import KnowledgeBaseTool
from gateway.tools.web_search import WebSearch
from gateway.upstream import Upstreams
from gateway.upstream.local import LocalModel
from retrieval import KnowledgeError

_ANSWER_SECONDS = 30
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    ok: bool = True
    advice: str = ""


def problem(subject: str, detail: object, advice: str = "") -> Finding:
    return Finding(subject, str(detail), False, advice)


async def findings(config: Config, path: Path | None, token: str | None = None) -> AsyncIterator[Finding]:
    file = path or Path("toolway.yaml")
    source = str(file) if await asyncio.to_thread(file.exists) else "the environment; there is no toolway.yaml"
    yield Finding("Configuration", f"read from {source}")
    yield await _keys(config)
    if config.identity or token is not None:
        from gateway.cli import check_people

        async for finding in check_people.findings(config, token):
            yield finding
    async for finding in _models(config):
        yield finding
    store = await _store(config)
    yield store
    if store.ok:
        async for finding in _credentials(config):
            yield finding
    if config.ledger.enabled is not False:
        yield await _ledger(config)
    yield await asyncio.to_thread(_workspaces, config.workspaces)
    async for finding in _tools(config):
        yield finding
    if knowledge.is_on(config):
        yield await _knowledge(config)


async def _keys(config: Config) -> Finding:
    keyring = Keyring.of(config)
    with suppress(ConfigError, GatewayError, OSError):  # `_store` says why
        async with AsyncExitStack() as stack:
            store, _ = await open_store(config, stack)
            await LiveKeys(store, keyring).refresh()
    if keyring.open:
        return Finding("Keys", "none, so only loopback is served")
    if config.identity and not keyring.all():
        return Finding("Keys", "none, so only the issuer's people are served")
    if not keyring.all():
        return problem("Keys", "all are revoked or expired", "Make one with: toolway keys create NAME --admin")
    return Finding("Keys", counted(len(keyring.all()), "key"))


async def _models(config: Config) -> AsyncIterator[Finding]:
    if config.local:
        yield await _local_model()
    elif not config.upstreams:
        yield problem("Model", *NO_MODEL.split("\n", 1))
    else:
        for probe in [asyncio.create_task(_upstream(settings, config)) for settings in config.upstreams]:
            yield await probe


async def _local_model() -> Finding:
    try:
        model = LocalModel()
        await model.start()
    except ConfigError as error:
        return problem("Local model", error)
    await model.close()
    return Finding("Local model", f"{model.name} starts")


async def _upstream(settings: UpstreamSettings, config: Config) -> Finding:
    subject = f"Upstream {settings.name}"
    model = settings.default_model
    try:
        alone = Upstreams([replace(settings, retries=0, fallback=None)], config.limits, Secrets(config.secrets()))
    except ConfigError as error:
        return problem(subject, error)
    names: list[str] = []
    try:
        try:
            names = [each["id"] for each in await alone.first().models()]
        except GatewayError as error:  # not every provider has a list, or lets every key read it
            if not model or error.code == "upstream_unreachable":
                raise
        if model and model not in names:
            await alone.complete([{"role": "user", "content": "Hi"}], model, timeout=_ANSWER_SECONDS, max_tokens=1)
    except GatewayError as error:
        return problem(subject, error.message, _upstream_advice(error, settings, names))
    finally:
        await alone.close()
    if model:
        return Finding(subject, f"serves {model}")
    advice = f"No default model is set, which agents need. Set LLM_MODEL or default_model. {_offer(names, '')}"
    needed = not any(each.default_model for each in config.upstreams)
    return Finding(subject, f"lists {counted(len(names), 'model')}", advice=advice if needed else "")


def _upstream_advice(error: GatewayError, settings: UpstreamSettings, names: list[str]) -> str:
    if error.code == "upstream_unreachable" or error.status == 504:
        return "Check its base_url (LLM_BASE_URL), and that the server is running."
    if error.status in (401, 403):
        return "Check its oauth settings." if settings.oauth else "Check its api_key (LLM_API_KEY)."
    if error.status in (402, 429):
        return "Check the account's balance and rate limits."
    if names and error.status < 500:
        return f"Check its default_model (LLM_MODEL). {_offer(names, settings.default_model or '')}"
    return "Check its base_url (LLM_BASE_URL), which usually ends in /v1, and its default_model (LLM_MODEL)."


def _offer(names: list[str], wanted: str) -> str:
    if not names:
        return ""
    nearest = get_close_matches(wanted, names, n=5, cutoff=0)
    more = " and more" if len(names) > len(nearest) else ""
    return f"It lists {', '.join(nearest)}{more}."


async def _store(config: Config) -> Finding:
    try:
        async with AsyncExitStack() as stack:
            store, redis = await open_store(config, stack)
            await store.commit(Change("check").put("write", b""), Change("check").delete("write"))
            warning = ""
            if redis and not await redis.eviction_policies():
                warning = UNKNOWN_POLICY
    except (ConfigError, RedisFullError) as error:  # these say what to do
        return problem("Sessions", error)
    except (GatewayError, OSError) as error:
        if config.redis_url and isinstance(error, GatewayError):
            return problem("Sessions", error, "Check redis_url, and that Redis is running.")
        return problem("Sessions", error, "Check data_dir, and that you may write there.")
    if isinstance(store, MemoryStore):
        return Finding("Sessions", "in memory, so they end with the process")
    return Finding("Sessions", "in Redis" if redis else f"in SQLite, under {config.data_dir}", advice=warning)


async def _credentials(config: Config) -> AsyncIterator[Finding]:
    try:
        async with AsyncExitStack() as stack:
            store, _ = await open_store(config, stack)
            census = await Credentials(store, secret_key_of(config)).census()
    except (ConfigError, GatewayError, OSError) as error:
        yield problem("Credentials", error)
        return
    if not census.total:
        return
    advice = "Run `toolway credentials reencrypt` before you drop that key." if census.under_earlier_key else ""
    detail = f"{census.total} stored, {census.under_earlier_key} of them under an earlier secret key"
    yield Finding("Credentials", detail, advice=advice)
    if census.unreadable:
        yield problem("Credentials", f"no secret key opens {census.unreadable} of them", HOW_TO_OPEN)
    if census.too_short:
        detail = f"{census.too_short} too short to mask without garbling results"
        yield problem("Credentials", detail, "Have the application store longer ones, or delete them.")


async def _ledger(config: Config) -> Finding:
    try:
        ledger = Ledger(config, Secrets(config.secrets()))
    except ConfigError as error:
        return problem("Ledger", error)
    status = await ledger.status()
    await ledger.close()
    if status.problem:
        where = "ledger.url, and that PostgreSQL is running" if config.ledger.url else "ledger.db in data_dir"
        return problem("Ledger", status.problem, f"Check {where}.")
    advice = "Replicas on other machines would each see only their own share. Set ledger.url." if status.partial else ""
    return Finding("Ledger", f"in {status.database}", advice=advice)


def _workspaces(folder: Path) -> Finding:
    try:
        private.make_folder(folder)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"A full disk still takes an empty file.")
    except OSError as error:
        return problem("Workspaces", f"{folder}: {error.strerror}", "Set workspace_dir to a folder that you may write.")
    return Finding("Workspaces", f"under {folder}")


async def _tools(config: Config) -> AsyncIterator[Finding]:
    rest = replace(config, upstreams=[], local=False, redis_url=None, sessions=replace(config.sessions, store="memory"))
    rest = replace(rest, rag=replace(config.rag, enabled=False), ledger=replace(config.ledger, enabled=False))
    try:
        kit = await build(rest)
    except ConfigError as error:
        yield problem("Tools", error, "The MCP servers are tried once this is mended." if config.mcp_servers else "")
        return
    async with kit:
        while any(status.error == "it is still starting" for status in kit.mcp.status()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)  # its connect_timeout ends this, at the latest
        yield Finding("Tools", ", ".join(each.name for each in kit.registry if "__" not in each.name) or "none")
        for finding in _tools_that_are_off(kit.registry):
            yield finding
        for status in kit.mcp.status():
            subject = f"MCP server {status.name}"
            what = "url and headers" if config.mcp_servers[status.name].url else "command, args and env"
            if status.answers_only_users:
                yield Finding(subject, "answers only users, so its tools are listed once one who has signed in asks")
            elif status.connected:
                yield Finding(subject, counted(status.tools, "tool"))
            else:
                yield problem(subject, status.error, f"Check the {what} of mcp_servers.{status.name}.")
        for name in config.openapi:
            if count := sum(each.name.startswith(f"{name}__") for each in kit.registry):
                yield Finding(f"API {name}", counted(count, "tool"))
        for each in kit.registry.left_out():
            yield problem(each.source, f"{each.tool} is left out: {each.reason}")
        known = [each.name for each in kit.registry]
        if knowledge.is_on(config):
            known.append(KnowledgeBaseTool.name)
        unlisted = [server for server in kit.mcp.servers if server.error or server.is_per_user]
        unknowable = [f"{server.name}__*" if server.settings.prefix else "*" for server in unlisted]
        absent = _absent_tools(config, kit.registry, known, unknowable)
        for finding in [*absent, *_unused_options(config, kit.registry, unknowable)]:
            yield finding


def _tools_that_are_off(registry: ToolRegistry) -> Iterator[Finding]:
    if how := registry.how_to_enable(WebSearch.name):
        yield Finding("Web search", "off, so no query leaves for a search engine", advice=how)
    if how := registry.how_to_enable(DataAnalysis.name):
        is_asked_for = registry.policy(DataAnalysis.name).enabled
        yield Finding("Data analysis", "not installed", ok=not is_asked_for, advice=how)


def _absent_tools(config: Config, registry: ToolRegistry, known: list[str], unknowable: list[str]) -> Iterator[Finding]:
    """A misspelt name allows nothing, in silence. A glob may be meant for tools that are yet to come."""
    lists = {f"Agent {name}": agent.tools for name, agent in config.agents.items()}
    lists |= {f"Key {key.name}": key.tools for key in config.keys}
    lists |= {f"Role {name}": role.tools for name, role in config.roles.items()}
    for subject, names in lists.items():
        for name in names or ():
            if how := registry.how_to_enable(name):
                yield problem(subject, f"its tools name {name}, which is off", how)
            elif not (is_glob(name) or matches(known + unknowable, name)):
                nearest = get_close_matches(name, known, n=1, cutoff=0.8)
                advice = f"Did you mean {nearest[0]}?" if nearest else "Switch it on, add its plugin, or remove it."
                yield problem(subject, f"its tools name {name}, and there is no such tool", advice)


def _unused_options(config: Config, registry: ToolRegistry, unknowable: list[str]) -> Iterator[Finding]:
    """Start-up lets these pass, since a server's tools can change. But a misspelt name guards nothing."""
    of_servers = [f"{server}__*" for server in config.mcp_servers]
    for name in config.tools:
        is_missing = not (is_glob(name) or name in registry or matches(unknowable, name))
        if is_missing and matches(of_servers, name) and registry.policy(name).enabled is not False:
            nearest = get_close_matches(name, [each.name for each in registry], n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else "Remove it."
            yield problem(f"tools.{name}", "its server has no such tool, so these options do nothing", advice)


async def _knowledge(config: Config) -> Finding:
    """This opens the index and its models, and indexes nothing."""
    try:
        base = knowledge.find_server(config) or knowledge.open_base(config)
        try:
            return Finding("Knowledge base", f"{counted(len(await base.documents()), 'document')} indexed so far")
        finally:
            await base.close()
    except (ConfigError, KnowledgeError) as error:
        return problem("Knowledge base", Secrets(config.secrets()).redact(str(error)))
