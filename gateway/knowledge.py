"""The knowledge base's place in the gateway."""

from gateway.config import Config
from gateway.executor import ToolRegistry
from gateway.redaction import Secrets
from gateway.upstream import Upstreams
from retrieval import KnowledgeBase


def check_workers(config: Config, workers: int) -> None:
    """Raise `ConfigError` if so many processes cannot share the base."""


def assemble(config: Config, registry: ToolRegistry, models: Upstreams, secrets: Secrets) -> KnowledgeBase | None:
    """The base, with its tool registered; None where it is off."""
    return None
