"""The settings of a provider."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from gateway.common.redaction import is_secret_name
from gateway.config.section import Count, Name, SecondsOrZero, Section, check_url

Api = Literal["chat", "responses", "messages"]


class OAuthSettings(Section, kw_only=True, frozen=True):
    """OAuth2 client credentials, in place of an API key."""

    token_url: str
    """Where tokens are issued."""
    client_id: str
    """The client's id."""
    client_secret: str
    """The client's secret."""
    scope: str | None = None
    """The scopes to ask for, separated by spaces."""
    auth_method: Literal["post", "basic"] = "post"
    """Whether the id and the secret go in the form or in a Basic header."""

    def __post_init__(self) -> None:
        check_url("token_url", self.token_url)


Rate = Annotated[float, Meta(ge=0, le=1e6)]


class PriceSettings(Section, kw_only=True, frozen=True):
    """What a model costs, in US dollars for a million tokens."""

    input: Rate
    """Tokens of the prompt."""
    cached_input: Rate | None = None
    """Those read from the provider's cache. Unset: as `input`."""
    cache_write: Rate | None = None
    """Those written to the provider's cache. Unset: as `input`."""
    output: Rate = 0
    """Tokens that the model writes, its reasoning included."""


class UpstreamSettings(Section, kw_only=True, frozen=True):
    """A provider of models."""

    name: Name = "main"
    """What errors, logs and `fallback` call it."""
    base_url: str
    """The URL that `/chat/completions`, `/responses` or `/messages` is added to."""
    apis: Annotated[list[Api], Meta(min_length=1)] | None = None
    """What it speaks, best first. Unset: `[responses, chat]` for OpenAI and Azure's v1 API, `[messages, chat]` for
    Anthropic, and `[chat]` elsewhere."""
    params: dict[str, Any] = {}
    """Fields for every request that the gateway writes, where neither the client nor the agent sets them."""
    api_key: str | None = None
    """Sent as a bearer token, or to the Messages API in `x-api-key`."""
    api_key_header: str | None = None
    """Send the key bare in this header instead; Azure's is `api-key`."""
    oauth: OAuthSettings | None = None
    """Fetch bearer tokens with client credentials."""
    default_model: str | None = None
    """The model for agents that name none, and for requests that fall back to this upstream."""
    models: list[str] = field(default_factory=lambda: ["*"])
    """Names or globs. The first upstream that matches serves a request."""
    headers: dict[str, str] = {}
    """Added to every request."""
    query: dict[str, str] = {}
    """Query parameters added to every request, such as Azure's `api-version`."""
    ca_file: Path | None = None
    """A PEM file with a private CA to trust, besides the system's."""
    context_tokens: Count | None = None
    """The models' window. Unset, it comes from the provider or the table of models, or else is 128,000 tokens."""
    retries: Annotated[int, Meta(ge=0, le=10)] = 2
    """Further tries after a connection failure, a time-out, a 408, a 409, a 429 or a 5xx."""
    max_retry_wait: SecondsOrZero = 10
    """A `Retry-After` longer than this is not waited for: the fallback or the client gets it."""
    fallback: str | None = None
    """The upstream to turn to when the retries are spent."""
    pool: Name | None = None
    """Upstreams of one pool share the load of the models that they serve."""
    weight: Annotated[float, Meta(gt=0, le=1e6)] = 1
    """Its share of its pool's conversations."""
    rest_seconds: SecondsOrZero = 10
    """How long it is passed over after it has failed, where there is a pool or a fallback. 0: never."""
    prices: dict[str, PriceSettings] = {}
    """By a model's name or a glob. They replace those of the built-in table."""
    text_tool_calls: bool = False
    """Whether a call that the model writes into its text, between `<tool_call>` tags, counts as a call."""
    developer_role: Literal["developer", "system"] = "developer"
    """The role that `developer` messages are sent under. A provider that refuses it gets `system` anyway."""
    stream_usage: bool = True
    """Whether the provider accepts `stream_options.include_usage`. Without it, streamed usage is estimated."""
    default_tools: list[str] | None = None
    """The tools offered in auto mode where neither the request nor the agent names any. Null: all."""

    def __post_init__(self) -> None:
        check_url("base_url", self.base_url)
        for path in ("/chat/completions", "/v1/responses", "/v1/messages"):
            if self.base_url.rstrip("/").endswith(path):
                raise ValueError(f"base_url must stop before {path.removeprefix('/v1')}")
        if self.api_key and self.oauth:
            raise ValueError("set api_key or oauth, not both")
        if not all(text.isprintable() for text in (self.api_key or "", *self.headers, *self.headers.values())):
            raise ValueError("api_key and headers cannot hold line breaks or control characters")

    def secrets(self) -> list[str | None]:
        named = [value for name, value in (self.headers | self.query).items() if is_secret_name(name, anywhere=True)]
        bare = [value.removeprefix("Bearer ") for value in named]
        return [self.api_key, self.oauth.client_secret if self.oauth else None, *bare]
