"""Configuration: what can be set (`settings`), and how it is read from toolway.yaml and the environment (`sources`)."""

from gateway.config.settings import (
    DEFAULT_AGENT,
    DEFAULT_KEY,
    AgentSettings,
    ApprovalSettings,
    CacheSettings,
    Config,
    ContextSettings,
    KeySettings,
    Limits,
    OAuthSettings,
    PluginSettings,
    SessionSettings,
    UpstreamSettings,
)

__all__ = [
    "DEFAULT_AGENT",
    "DEFAULT_KEY",
    "AgentSettings",
    "ApprovalSettings",
    "CacheSettings",
    "Config",
    "ContextSettings",
    "KeySettings",
    "Limits",
    "OAuthSettings",
    "PluginSettings",
    "SessionSettings",
    "UpstreamSettings",
]
