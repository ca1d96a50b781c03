"""The settings, with their defaults. The line under a field is its entry in the configuration reference."""

import base64
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit
from zoneinfo import ZoneInfo

from msgspec import Meta, field, structs

from gateway.common.patterns import matches
from gateway.config import sources
from gateway.config.limits import Limits
from gateway.config.people import IdentitySettings, RoleSettings
from gateway.config.section import (
    KEY_CHARS,
    KEY_TOO_SHORT,
    MIB,
    Count,
    Dollars,
    Name,
    Seconds,
    SecondsOrZero,
    Section,
    check_url,
)
from gateway.config.upstreams import UpstreamSettings
from gateway.core.options import Mode
from gateway.errors import ConfigError
from gateway.tools.mcp.settings import McpServerSettings
from gateway.tools.openapi.settings import OpenApiSettings
from retrieval.settings import Settings as RagSettings
from retrieval.types import DEFAULT_COLLECTION

DEFAULT_AGENT = "agent"
DEFAULT_KEY = "default"
"""The name of the key from `TOOLWAY_API_KEY`, and of the caller where there are no keys or no server."""
PEOPLE_KEY = "identity"
"""What stands for the name of a key where a person has asked, with the issuer's token."""

_SECRET_KEY_CHARS = 8
_ORIGIN = re.compile(r"\*|[^/\s]+://[^/\s]+/?")


class ContextSettings(Section, kw_only=True, frozen=True):
    """What an agent does with a conversation that has grown too long."""

    policy: Literal["summarize", "last_messages", "token_limit"] = "summarize"
    """Summarise the older steps with the model, or drop them."""
    max_messages: Count = 40
    """For `last_messages`: how many to keep, besides the system prompt and the original task."""
    max_tokens: Count | None = None
    """The most tokens in a prompt, where that should be less than the window allows."""


class AgentSettings(Section, kw_only=True, frozen=True):
    """A model with a prompt and tools, which clients ask for by its name."""

    model: str | None = None
    """By default, the first upstream's `default_model`."""
    tools: list[str] | None = None
    """Names or globs. Null: all that the key permits."""
    collections: list[str] | None = None
    """Names or globs, of the knowledge base's collections that it searches. Null: all that the key permits."""
    system_prompt: str | None = None
    """Replaces the default prompt."""
    system_prompt_extra: str | None = None
    """Is added to the prompt."""
    max_steps: Count = 20
    """The most model calls in a turn."""
    show_steps: bool = False
    """Writes a line for each call and wait into the reply's reasoning, for chat UIs that show nothing else of them."""
    temperature: float | None = None
    """Used where the request sets none."""
    top_p: float | None = None
    """Used where the request sets none."""
    max_tokens: Count | None = None
    """Used where the request sets none."""
    params: dict[str, Any] = {}
    """Defaults for any other fields of the request, such as `seed` or `reasoning_effort`."""
    context: ContextSettings = ContextSettings()
    """How long conversations are fitted to the window."""

    def defaults(self) -> dict[str, Any]:
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "max_tokens": self.max_tokens}
        return {name: value for name, value in (sampling | self.params).items() if value is not None}


class KeySettings(Section, kw_only=True, frozen=True):
    """An API key of the gateway's own."""

    name: Name
    """Its sessions and budgets go by this name."""
    key: str
    """The secret that clients send as a bearer token. It has at least 16 characters."""
    admin: bool = False
    """May use the dashboard and the admin routes, and reach other keys' sessions."""
    approver: bool | list[str] = False
    """May list and decide others' approvals: of every tool, or of these names or globs."""
    auditor: bool = False
    """May read the ledger and the metrics."""
    user: Annotated[str, Meta(pattern=r"\S", max_length=256)] | None = None
    """It always acts as this user, whichever one a request names."""
    identity_users: bool = False
    """The users that it names are the issuer's people, and share their credentials."""
    tools: list[str] | None = None
    """Names or globs. Null: all."""
    models: list[str] | None = None
    """Names or globs, of models and agents. Null: all."""
    collections: list[str] | None = None
    """Names or globs, of the knowledge base's collections that it may search. Null: `default`, or all for an admin."""
    writable_collections: list[str] = []
    """Those of its collections whose documents it may list, add and remove. An admin key may for all of its own."""
    mode: Mode | None = None
    """The mode where neither the request nor the session has one."""
    requests_per_minute: Count | None = None
    """The most requests in any 60 seconds."""
    tokens_per_day: Count | None = None
    """The most tokens in a UTC day. It is checked before each model call, and calls in flight count."""
    usd_per_day: Dollars | None = None
    """The most dollars in a UTC day. With it, a model that has no price is refused."""
    usd_per_month: Dollars | None = None
    """The most dollars in a calendar month, in UTC."""
    relay_paths: list[str] = field(default_factory=lambda: ["embeddings"])
    """The other OpenAI paths, or globs of them, that are relayed."""

    @property
    def account(self) -> str:
        """What its sessions, responses and limits go by."""
        return self.name

    @property
    def label(self) -> str:
        """For the start of a sentence."""
        return f"The key {self.name!r}"

    @property
    def keeper(self) -> str:
        """The name of the key under which its users' credentials are kept."""
        return PEOPLE_KEY if self.identity_users else self.name

    def may_approve(self, tool_name: str) -> bool:
        if isinstance(self.approver, list):
            return self.admin or matches(self.approver, tool_name)
        return self.admin or self.approver

    def may_search(self, collection: str) -> bool:
        if self.collections is None:
            return self.admin or collection == DEFAULT_COLLECTION
        return matches(self.collections, collection)


class ApprovalSettings(Section, kw_only=True, frozen=True):
    """Calls that wait for a person."""

    timeout: Seconds = 300
    """Seconds until a call that nobody has decided is refused."""
    yes_words: list[Annotated[str, Meta(pattern=r"\w")]] = []
    """What confirms a call in a chat besides "yes", such as `[ja, oui]`. Case and a final `.` or `!` do not count."""


class WebhookSettings(Section, kw_only=True, frozen=True):
    """A service that is told when an approval is needed, and when a background response ends."""

    url: str
    """Each event is posted here until the answer is a 2xx."""
    secret: Annotated[str, Meta(min_length=16)]
    """Signs the events: `whsec_` and then base64, or any other text as it is."""

    def __post_init__(self) -> None:
        check_url("url", self.url)
        try:
            self.signing_key()
        except ValueError:
            raise ValueError("secret begins with whsec_, and the rest is not base64") from None

    def signing_key(self) -> bytes:
        if self.secret.startswith("whsec_"):
            return base64.b64decode(self.secret.removeprefix("whsec_"), validate=True)
        return self.secret.encode()


class SessionSettings(Section, kw_only=True, frozen=True):
    """Where histories are kept, and for how long."""

    store: Literal["sqlite", "memory", "redis"] = "sqlite"
    """With `redis_url` set, it is always Redis."""
    ttl: SecondsOrZero = 604800
    """Idle seconds until a session is deleted; 0 keeps it for ever."""
    caller_workspace_ttl: SecondsOrZero = 0
    """Idle seconds until the workspace of a named user, or of a key, is deleted; 0 keeps it for ever."""
    timezone: str = "UTC"
    """The IANA zone that timestamps are shown in."""

    def __post_init__(self) -> None:
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"timezone {self.timezone!r} is not an IANA name such as Asia/Shanghai") from None


class CacheSettings(Section, kw_only=True, frozen=True):
    """The cache of tool results."""

    ttl: Seconds = 300
    """Seconds that a result is kept, unless its tool says otherwise."""
    max_size: Count = 1000
    """The most entries."""
    max_bytes: Count = 64 * MIB
    """The most bytes."""


class LedgerSettings(Section, kw_only=True, frozen=True):
    """The record of requests, tool calls, decisions and changes."""

    enabled: bool | None = None
    """False keeps no record, and leaves the dashboard without its charts; budgets still hold. By default it is on,
    except in a program that brings its own `Store` and sets no `url`."""
    url: str | None = None
    """A PostgreSQL database, for replicas to share. It needs the `postgres` extra. By default, SQLite in `data_dir`."""
    days: Annotated[float, Meta(gt=0, le=36500)] = 30
    """How long requests and audit events are kept. Daily totals are kept for ever."""
    content: bool = False
    """Keep each model call's prompt and answer too."""
    backlog: Count = 20_000
    """The most requests, and the most audit events, that wait in memory while the database is away."""

    def __post_init__(self) -> None:
        if self.url:
            check_url("url", self.url, ("postgresql", "postgres"))


class PluginSettings(Section, kw_only=True, frozen=True):
    """A plugin with settings. Without any, the source alone will do."""

    source: str
    """A `.py` file, a module, or the name of a `toolway.plugins` entry point."""
    settings: dict[str, Any] = {}
    """Handed to the plugin."""


class Config(Section, kw_only=True, frozen=True):
    """The top level of toolway.yaml."""

    data_dir: Path = Path(".toolway")
    """Holds SQLite, the workspaces and the embedded index."""
    workspace_dir: Path | None = None
    """Under `data_dir` by default. Replicas must share it."""
    redis_url: str | None = None
    """A single Redis, or any node of a cluster. Sessions, cache, limits and approvals then live there."""
    secret_key: str | None = None
    """Encrypts users' credentials and signs links. By default, one that is generated in `data_dir`."""
    public_url: str | None = None
    """Where browsers reach the gateway, for the links that it gives. By default, the address of each request."""
    allowed_hosts: list[str] = []
    """Host names to answer to besides loopback's, where there are no keys."""
    cors_origins: list[str] = []
    """The web origins that may call the gateway."""
    default_mode: Mode = "standard"
    """The mode where nothing else decides it."""
    local: bool = False
    """Serve the small demonstration model in place of `upstreams`."""
    upstreams: list[UpstreamSettings] = []
    """Without any, `LLM_BASE_URL`, `LLM_API_KEY`, `LLM_MODEL` and `LLM_CONTEXT_TOKENS` define one."""
    agents: dict[str, AgentSettings] = {}
    """By name. `agent` always exists, and can be redefined."""
    keys: list[KeySettings] = []
    """Without any, `TOOLWAY_API_KEY` defines an admin key. With none at all, only loopback is served."""
    identity: IdentitySettings | None = None
    """The company's issuer, whose tokens work wherever a key does."""
    roles: dict[str, RoleSettings] = {}
    """By name. What the issuer's people may do. A list that a role leaves unset grants nothing."""
    approvals: ApprovalSettings = ApprovalSettings()
    """Calls that wait for a person."""
    webhooks: list[WebhookSettings] = []
    """Services that are told of approvals and of background responses."""
    sessions: SessionSettings = SessionSettings()
    """Where histories are kept."""
    cache: CacheSettings = CacheSettings()
    """The cache of tool results."""
    ledger: LedgerSettings = LedgerSettings()
    """The record of requests, and the audit trail."""
    plugins: list[str | PluginSettings] = []
    """Files, modules or entry points. Every `Tool` and `Plugin` at their top level is registered."""
    tools: dict[str, dict[str, Any]] = {}
    """Options by tool name or glob. A name wins over a glob."""
    mcp_servers: dict[str, McpServerSettings] = {}
    """By name. Their tools are called `SERVER__TOOL`."""
    openapi: dict[str, OpenApiSettings] = {}
    """By name. Their operations are the tools `NAME__OPERATIONID`."""
    rag: RagSettings = RagSettings()
    """The knowledge base."""
    limits: Limits = Limits()
    """Sizes and times."""

    def __post_init__(self) -> None:
        for name in ("data_dir", "workspace_dir"):  # a program may give them as text
            if isinstance(folder := getattr(self, name), str):
                structs.force_setattr(self, name, Path(folder))
        upstreams = [upstream.name for upstream in self.upstreams]
        _check_unique("upstreams", upstreams)
        self._check_keys()
        for index, upstream in enumerate(self.upstreams):
            if upstream.fallback is not None and upstream.fallback not in set(upstreams) - {upstream.name}:
                raise ValueError(f"upstreams[{index}].fallback {upstream.fallback!r} is not another upstream's name")
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"cors_origins has {origin!r}, which is not an origin such as https://app.example.com")
        self._check_tool_settings()
        if self.redis_url:
            check_url("redis_url", self.redis_url, ("redis", "rediss", "unix"))
        elif self.sessions.store == "redis":
            raise ValueError("sessions.store is redis, but redis_url is not set")

    def _check_keys(self) -> None:
        _check_unique("keys", [key.name for key in self.keys])
        if len({key.key.strip() for key in self.keys}) < len(self.keys):
            raise ValueError("two entries under keys have the same secret")
        if self.roles and not self.identity:
            raise ValueError("roles are set, but identity is not; say which issuer's people they are for")
        for key in self.keys:
            if is_for_people(key.name):
                raise ValueError(f"the name {key.name!r} is kept for the issuer's people; give that key another")
            if len(key.key.strip()) < KEY_CHARS:
                raise ValueError(f"the key named {key.name!r} {KEY_TOO_SHORT}")

    def _check_tool_settings(self) -> None:
        if self.public_url:
            check_url("public_url", self.public_url)
        if self.secret_key and min(len(each.strip()) for each in self.secret_key.split(",")) < _SECRET_KEY_CHARS:
            raise ValueError("secret_key (TOOLWAY_SECRET_KEY) is too short; make one with `openssl rand -hex 32`")
        if both := self.openapi.keys() & self.mcp_servers.keys():
            raise ValueError(f"{min(both)!r} is under both openapi and mcp_servers; give each its own name")

    @classmethod
    def from_env(cls, path: str | Path | None = None, environ: Mapping[str, str] | None = None) -> "Config":
        """Read `path`, or ./toolway.yaml where it exists, and the environment."""
        source = sources.ConfigSource.read(Path(path) if path else None, environ)
        config = source.convert(cls)
        for upstream in config.upstreams:
            if upstream.ca_file and not upstream.ca_file.is_file():
                raise ConfigError(f"{source.name}: ca_file of the upstream {upstream.name!r} does not exist")
        plugins = [structs.replace(plugin, source=source.locate(plugin.source)) for plugin in config.plugin_list]
        rag = config.rag.relative_to(source.folder)
        servers = dict(config.mcp_servers)
        for name, server in config.mcp_servers.items():
            if not (server.url or server.cwd):
                servers[name] = structs.replace(server, cwd=source.folder)
        apis = dict(config.openapi)
        for name, api in config.openapi.items():
            if not api.spec_is_url:
                apis[name] = structs.replace(api, spec=str(source.path_of(api.spec)))
        data_dir = source.folder / config.data_dir
        return structs.replace(config, data_dir=data_dir, plugins=plugins, rag=rag, mcp_servers=servers, openapi=apis)

    @property
    def workspaces(self) -> Path:
        return self.workspace_dir or self.data_dir / "workspaces"

    @property
    def stores_in_memory(self) -> bool:
        """Then only the server has its sessions, keys and credentials, and a restart forgets them."""
        return self.sessions.store == "memory" and not self.redis_url

    @property
    def plugin_list(self) -> list[PluginSettings]:
        return [PluginSettings(source=plugin) if isinstance(plugin, str) else plugin for plugin in self.plugins]

    def secrets(self) -> list[str | None]:
        return [
            *(unquote(urlsplit(url or "").password or "") for url in (self.redis_url, self.ledger.url)),
            *(secret for webhook in self.webhooks for secret in (webhook.url, webhook.secret)),
            self.rag.qdrant_api_key,
            *(key.key for key in self.keys),
            self.identity.client_secret if self.identity else None,
            *(secret for upstream in self.upstreams for secret in upstream.secrets()),
            *(secret for server in self.mcp_servers.values() for secret in server.secrets()),
            *(secret for api in self.openapi.values() for secret in api.secrets()),
            *(each.strip() for each in (self.secret_key or "").split(",")),
        ]


def is_for_people(name: str) -> bool:
    """A key of such a name would reach what is theirs."""
    return name.partition(":")[0] == PEOPLE_KEY


def _check_unique(section: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} entries under {section} are named {name!r}; give each its own name")
