"""Configuration: what can be set (`settings`, `upstreams`, `people`, `limits`), and how it is read (`sources`)."""

from gateway.config.limits import Limits
from gateway.config.people import IdentitySettings, RoleSettings
from gateway.config.settings import (
    DEFAULT_AGENT,
    DEFAULT_KEY,
    PEOPLE_KEY,
    AgentSettings,
    ApprovalSettings,
    CacheSettings,
    Config,
    ContextSettings,
    KeySettings,
    PluginSettings,
    SessionSettings,
    WebhookSettings,
)
from gateway.config.upstreams import OAuthSettings, UpstreamSettings

__all__ = [
    "DEFAULT_AGENT",
    "DEFAULT_KEY",
    "PEOPLE_KEY",
    "AgentSettings",
    "ApprovalSettings",
    "CacheSettings",
    "Config",
    "ContextSettings",
    "IdentitySettings",
    "KeySettings",
    "Limits",
    "OAuthSettings",
    "PluginSettings",
    "RoleSettings",
    "SessionSettings",
    "UpstreamSettings",
    "WebhookSettings",
]
