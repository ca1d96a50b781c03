"""The knowledge base's place in the gateway: whether it is on, who holds its index, and its tool.

Only one process can open the embedded index. A server that has it leaves its `address`, and the other processes go
through its routes (`remote`). The routes that read documents pass hooks as the tool does (`hooked`).
"""

import logging
import socket
from contextlib import AbstractContextManager, nullcontext

from gateway.common.redaction import Secrets
from gateway.config import Config, folders
from gateway.errors import ConfigError, GatewayError
from gateway.executor import ToolRegistry
from gateway.knowledge import address
from gateway.knowledge.remote import RemoteBase, RemoteSearchTool
from gateway.tools.knowledge import KnowledgeBaseTool
from gateway.upstream import Upstreams
from retrieval import KnowledgeBase, KnowledgeError
from retrieval.rewriting import Rewriter

log = logging.getLogger("toolway")


def is_on(config: Config) -> bool:
    if ToolRegistry(config.tools).policy(KnowledgeBaseTool.name).enabled is False:
        return False
    return config.rag.is_on


def check_workers(config: Config, workers: int) -> None:
    """Raise `ConfigError` if so many processes cannot share the base."""
    if config.rag.qdrant_url or not is_on(config):
        return
    if workers > 1:
        raise ConfigError(
            "Several workers need rag.qdrant_url, because only one process can open the embedded index. "
            "Set it, or run one worker, or set rag.enabled to false."
        )
    if config.redis_url:
        log.warning("The knowledge base is this server's own. If there are other replicas, set rag.qdrant_url.")


def serving(config: Config, listener: socket.socket) -> AbstractContextManager[None]:
    """Wraps a server's life, so that other processes know where to reach its embedded index."""
    embedded = is_on(config) and not config.rag.qdrant_url
    return address.announced(config, listener) if embedded else nullcontext()


def find_server(config: Config) -> RemoteBase | None:
    """The running server that holds the embedded index, to be asked with the most able of the configuration's keys."""
    key = max(config.keys, key=lambda key: key.admin, default=None)
    url = address.find(config)
    return RemoteBase(url, key.key if key else None) if url else None


def open_base(config: Config, rewriter: Rewriter | None = None) -> KnowledgeBase:
    folders.close_off(config)
    try:
        return KnowledgeBase(config.rag, config.data_dir / "knowledge", rewriter)
    except KnowledgeError as error:
        raise ConfigError(f"{error} To do without it, set rag.enabled to false.") from None


def assemble(config: Config, registry: ToolRegistry, models: Upstreams, secrets: Secrets) -> KnowledgeBase | None:
    """The base, with its tool registered. None where it is off, or where the tool has to ask a running server."""
    if not is_on(config):
        return None
    secrets.add([config.rag.qdrant_api_key])
    rewriter = _rewriter(config.rag.rewrite_model, models)
    if server := find_server(config):
        registry.add(RemoteSearchTool(server, rewriter))
        return None
    base = open_base(config, rewriter)
    registry.add(KnowledgeBaseTool(base))
    return base


def _rewriter(model: str | None, models: Upstreams) -> Rewriter | None:
    if model is None:
        return None
    try:
        models.serving(model)
    except GatewayError as error:
        raise ConfigError(f"rag.rewrite_model: {error.message}") from None

    async def ask(messages: list[dict[str, str]]) -> str:
        text, _ = await models.complete(list(messages), model)
        return text

    return ask
