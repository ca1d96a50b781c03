"""`build`: the one assembly, which the server, the commands and the library share."""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gateway import knowledge
from gateway.api import cache_limits
from gateway.api.services import Services
from gateway.assembly.toolbox import Toolbox
from gateway.cache import ToolCallCache
from gateway.cache.redis import CHECK_IN_SECONDS
from gateway.common.lazy import lazy
from gateway.common.redaction import Secrets
from gateway.common.redis_link import RedisLink
from gateway.common.secret_key import SecretKey
from gateway.common.tasks import Background
from gateway.config import Config, UpstreamSettings
from gateway.config.folders import close_off
from gateway.executor import Plugin, Plugins, ToolExecutor, Waits
from gateway.executor.attachments import Attachments
from gateway.executor.credentials import Credentials
from gateway.executor.definitions import Definitions
from gateway.executor.links import Links
from gateway.executor.sign_ins import SignIns
from gateway.formatters import ToolResultFormatter
from gateway.identity import Access, Keyring, Meter
from gateway.identity.live_keys import POLL_SECONDS
from gateway.jobs import Queue, Webhooks
from gateway.prefetch.prefetcher import SAVE_SECONDS, Prefetcher
from gateway.records import Recorder, tracing
from gateway.records.labels import ModelLabels
from gateway.records.ledger import Ledger
from gateway.records.metrics import Metrics
from gateway.records.requests import RequestLog
from gateway.runs import Agent, Engine
from gateway.runs.background import BackgroundRuns
from gateway.runs.gate import Gate
from gateway.runs.records import DAY
from gateway.runs.users import Erasures, erasure
from gateway.session import SessionManager
from gateway.session.reader import Reach
from gateway.store import MemoryStore, RedisStore, SqliteStore, Store
from gateway.store.users import digest_of
from gateway.toolspec import Tool
from gateway.upstream import Upstreams
from gateway.upstream.local import LocalModel

if TYPE_CHECKING:
    from gateway.api.front import Front
    from gateway.identity.issuer import Issuer

_SWEEP_SECONDS = 60
_FLUSH_SECONDS = 1
_PLACE_CHECK_SECONDS = 5


@dataclass(kw_only=True, repr=False)
class Kit(Services):
    """A started gateway. Close it, or use it in `async with`, on the event loop that built it."""

    toolbox: Toolbox
    _stack: AsyncExitStack

    @lazy
    def app(self) -> "Front":
        """The ASGI app, to serve or to mount. From here on, this process also works on background responses."""
        from gateway.assembly.asgi import create_app

        self.runs.serve()
        self.erasures.serve()
        return create_app(self)

    async def close(self) -> None:
        await self.gate.drain(0)
        await self._stack.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def build(
    config: Config | str | Path | None = None,
    *,
    tools: Iterable[Tool | type[Tool]] = (),
    plugins: Iterable[Plugin | type[Plugin] | str] = (),
    store: Store | None = None,
) -> Kit:
    """Start everything but a server. If a part cannot start, the others are closed and `ConfigError` says why."""
    if not isinstance(config, Config):
        config = Config.from_env(config)
    limits = config.limits
    secrets = Secrets(config.secrets())
    background = Background()
    async with AsyncExitStack() as stack:
        has_own_store = store is not None
        store, redis = await open_store(config, stack, store)
        cache = ToolCallCache(config.cache.ttl, config.cache.max_size, config.cache.max_bytes, redis=redis)
        if redis:
            stack.push_async_callback(cache.close)
            await cache.check_in()
        reach = Reach(lambda: max((upstream.windows.largest for upstream in models), default=0), limits.body_bytes)
        sessions = SessionManager(store, config.sessions, config.workspaces.absolute(), cache.forget, reach)
        ledger = Ledger(config, secrets, store, beside_own_store=has_own_store)
        stack.push_async_callback(ledger.close)
        meter = Meter(store, redis)
        issuer = _start_issuer(config, background, stack)
        access = Access(Keyring.of(config), sessions, meter, store, ledger.spend_since, issuer)
        stack.push_async_callback(meter.flush)
        await access.live_keys.poll()
        if not redis:
            await cache_limits.apply(await cache_limits.saved(store, config.cache), cache)

        local = LocalModel() if config.local else None
        recorder = Recorder(RequestLog(secrets), ledger, tracing.start(secrets, stack))
        models = Upstreams([_settings_of(local)] if local else config.upstreams, limits, secrets, recorder)
        stack.push_async_callback(models.close)
        metrics = Metrics(ModelLabels(config, models), redis)
        stack.push_async_callback(metrics.close)
        recorder.count_in(metrics)

        toolbox = Toolbox(config, secrets)
        registry = toolbox.registry
        started = Plugins(limits.tool_seconds)
        base = knowledge.assemble(config, registry, models, secrets)
        stack.push_async_callback(started.close)
        await toolbox.add_own(started, [*tools, *plugins])
        if started.watch_models:
            models.plugins = started
        stack.push_async_callback(toolbox.close)
        definitions = {
            name: Definitions(name, server.pin, store, ledger, secrets) for name, server in config.mcp_servers.items()
        }
        mcp = await toolbox.start(definitions)

        queue = Queue(store, background)
        webhooks = Webhooks(config.webhooks, queue, metrics)
        waits = Waits(store, config.approvals, secrets, recorder, queue, webhooks)
        secret_key = secret_key_of(config)
        credentials = Credentials(store, secret_key)
        links = Links(secret_key, config.workspaces.absolute(), limits.link_seconds, config.public_url)
        sign_ins = SignIns(credentials, store, waits, links)
        executor = ToolExecutor(
            registry=registry,
            cache=cache,
            formatter=ToolResultFormatter(),
            plugins=started,
            waits=waits,
            store=store,
            credentials=credentials,
            sign_ins=sign_ins,
            attachments=Attachments(limits.workspace_bytes, links),
            limits=limits,
            secrets=secrets,
            recorder=recorder,
        )
        prefetcher = Prefetcher(executor, background)
        await prefetcher.load()
        stack.push_async_callback(prefetcher.save)
        executor.on_result = prefetcher.call_ended
        engine = Engine(
            config=config,
            access=access,
            executor=executor,
            prefetcher=prefetcher,
            upstreams=models,
            sessions=sessions,
            store=store,
            recorder=recorder,
        )

        stack.push_async_callback(background.close)
        gate = Gate(limits.concurrent_turns)
        runs = BackgroundRuns(engine, gate, queue, webhooks)
        waits.can_go_on = runs.can_go_on
        erasures = Erasures(engine, runs, background, has_replicas=redis is not None)
        erasures.notices.forgetters.append(lambda digest: mcp.forget(lambda caller: digest_of(*caller) == digest))
        queue.start()
        kit = Kit(
            config=config,
            agent=Agent(engine, gate, runs),
            sessions=sessions,
            store=store,
            cache=cache,
            registry=registry,
            plugins=started,
            models=models,
            executor=executor,
            approvals=waits,
            credentials=credentials,
            sign_ins=sign_ins,
            links=links,
            access=access,
            engine=engine,
            runs=runs,
            erasures=erasures,
            mcp=mcp,
            definitions=definitions,
            knowledge=base,
            gate=gate,
            redis=redis,
            secrets=secrets,
            background=background,
            recorder=recorder,
            metrics=metrics,
            ledger=ledger,
            local_start=_start(local, models, stack) if local else None,
            toolbox=toolbox,
            _stack=stack.pop_all(),
        )
    _start_housekeeping(kit)
    return kit


async def open_store(
    config: Config, stack: AsyncExitStack, store: Store | None = None
) -> tuple[Store, RedisLink | None]:
    close_off(config)
    redis = RedisLink(config.redis_url) if config.redis_url else None
    if redis:
        stack.push_async_callback(redis.close)
    if store is None:
        store = _configured_store(config, redis)
    await store.open()
    stack.push_async_callback(store.close)
    return store, redis


def _configured_store(config: Config, redis: RedisLink | None) -> Store:
    if redis:
        return RedisStore(redis)
    if config.stores_in_memory:
        return MemoryStore()
    return SqliteStore(config.data_dir / "sessions.db")


def secret_key_of(config: Config) -> SecretKey:
    return SecretKey(config.secret_key, config.data_dir / "secret.key")


def _start_issuer(config: Config, background: Background, stack: AsyncExitStack) -> "Issuer | None":
    """The gateway starts while the issuer is away too, and its keys work meanwhile."""
    if config.identity is None:
        return None
    from gateway.identity.issuer import REFRESH_SECONDS, Issuer

    issuer = Issuer(config.identity)
    stack.push_async_callback(issuer.close)
    stack.push_async_callback(background.close)
    background.start(issuer.refresh())
    background.every(REFRESH_SECONDS, issuer.refresh)
    return issuer


def _start_housekeeping(kit: Kit) -> None:
    every = kit.background.every
    sessions = kit.config.sessions
    every(min(max(sessions.ttl or _SWEEP_SECONDS, 1), _SWEEP_SECONDS), kit.sessions.cleanup_expired_sessions)
    if ttl := sessions.caller_workspace_ttl:
        every(min(max(ttl, 1), _SWEEP_SECONDS), kit.sessions.cleanup_caller_workspaces)
    kept = max(kit.config.limits.link_seconds, DAY)  # for its links, and for its follow-ups
    every(_SWEEP_SECONDS, partial(kit.sessions.cleanup_conversation_workspaces, kept))
    if kit.config.mcp_servers:
        every(_FLUSH_SECONDS, kit.mcp.settle)
        every(_PLACE_CHECK_SECONDS, kit.mcp.leave_deleted_places)
    every(_SWEEP_SECONDS, kit.store.sweep)
    every(_SWEEP_SECONDS, kit.ledger.prune)
    every(SAVE_SECONDS, kit.engine.prefetcher.save)
    every(POLL_SECONDS, kit.access.live_keys.poll)
    kit.background.start(kit.erasures.poll())
    every(erasure.POLL_SECONDS, kit.erasures.poll)
    every(_FLUSH_SECONDS, kit.access.configured_budgets.poll)
    if kit.redis:
        every(CHECK_IN_SECONDS, kit.cache.check_in)
    for flush in (kit.access.meter.flush, kit.metrics.flush, kit.ledger.flush):
        every(_FLUSH_SECONDS, flush)


def _settings_of(local: LocalModel) -> UpstreamSettings:
    """So small a model chooses badly among tools, so it is offered one unless a request names others."""
    return UpstreamSettings(
        name="local",
        apis=["chat"],
        base_url=local.base_url,
        api_key=local.api_key,
        default_model=local.name,
        context_tokens=local.context_tokens,
        developer_role="system",
        default_tools=["calculator"],
    )


def _start(local: LocalModel, models: Upstreams, stack: AsyncExitStack) -> "asyncio.Task[None]":
    """Requests wait until the model is up, or has failed."""
    ready = models.first().ready
    ready.clear()
    task = asyncio.create_task(local.start())
    task.add_done_callback(lambda _: ready.set())

    async def stop() -> None:
        task.cancel()
        await asyncio.wait([task])
        await local.close()

    stack.push_async_callback(stop)
    return task
