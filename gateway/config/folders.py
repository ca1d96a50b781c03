"""Keeping private the folders that the configuration names."""

from gateway import private
from gateway.config.settings import Config

_SCRATCH = ".toolway-*"
_IN_DATA_DIR = ("sessions.*", "ledger.db*", "secret.key", "knowledge", "knowledge-server.json", "workspaces", _SCRATCH)
_IN_WORKSPACE_DIR = ("sessions", "callers", "conversations", _SCRATCH)


def close_off(config: Config) -> None:
    """For folders that the operator made, or an earlier version. Those that the gateway makes are private already."""
    private.close_off(config.data_dir, _IN_DATA_DIR)
    private.close_off(config.workspaces, _IN_WORKSPACE_DIR)
