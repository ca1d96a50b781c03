"""Toolway: an OpenAI-compatible gateway that gives any model tools.

`build` starts it inside a Python program. The names here are imported on first use, so that a tool's file, or a
sandbox's worker, does not pay for the whole gateway.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gateway.errors import ConfigError, GatewayError
from gateway.toolspec import Attachment, Tool, ToolContext, ToolError, ToolResult, tool

if TYPE_CHECKING:
    from gateway.assembly import Kit, build
    from gateway.cache import ToolCallCache
    from gateway.config import Config
    from gateway.executor import ModelRequest, Plugin, ToolCall, ToolExecutor, ToolRegistry
    from gateway.formatters import FormattedResult, OutputFormat, ResultMetadata, ToolResultFormatter
    from gateway.identity import Policy
    from gateway.runs import AgentResult
    from gateway.session import Session, SessionManager
    from gateway.store import Change, MemoryStore, Record, SqliteStore, Store

__all__ = [
    "AgentResult",
    "Attachment",
    "Change",
    "Config",
    "ConfigError",
    "FormattedResult",
    "GatewayError",
    "Kit",
    "MemoryStore",
    "ModelRequest",
    "OutputFormat",
    "Plugin",
    "Policy",
    "Record",
    "ResultMetadata",
    "Session",
    "SessionManager",
    "SqliteStore",
    "Store",
    "Tool",
    "ToolCall",
    "ToolCallCache",
    "ToolContext",
    "ToolError",
    "ToolExecutor",
    "ToolRegistry",
    "ToolResult",
    "ToolResultFormatter",
    "build",
    "tool",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in ("config", "formatters", "cache", "store", "session", "identity", "executor", "runs", "assembly"):
            if name in vars(module := import_module(f"gateway.{home}")):
                return getattr(module, name)
    raise AttributeError(f"module 'gateway' has no attribute {name!r}")
