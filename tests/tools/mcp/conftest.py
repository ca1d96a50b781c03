from contextlib import asynccontextmanager

import msgspec
import pytest

from gateway import ToolContext
from gateway.common.redaction import Secrets
from gateway.config import Config
from gateway.config.settings import LedgerSettings
from gateway.errors import ConfigError
from gateway.executor.definitions import Definitions
from gateway.records.ledger import Ledger
from gateway.store import MemoryStore
from gateway.tools.mcp import McpServers, McpServerSettings
from tests.tools.mcp.wild import serving_wild


@pytest.fixture
def wild():
    with serving_wild() as server:
        yield server


class Registry(dict):
    def add(self, tool, source):
        if self.setdefault(tool.name, tool) is not tool:
            raise ConfigError("taken")

    def remove(self, name):
        del self[name]


class Connected(McpServers):
    def __init__(self, servers, workspace):
        self.registry, self.workspace = Registry(), workspace
        store, secrets = MemoryStore(), Secrets()
        ledger = Ledger(Config(data_dir=workspace.parent, ledger=LedgerSettings(enabled=False)), secrets, store)
        records = {name: Definitions(name, False, store, ledger, secrets) for name in servers}
        super().__init__(msgspec.convert(servers, dict[str, McpServerSettings]), self.registry, records)

    def names(self):
        return set(self.registry)

    async def call(self, name, /, **arguments):
        return await self.registry[name].run(arguments, ToolContext(workspace=self.workspace))


@pytest.fixture
def connect(tmp_path):
    @asynccontextmanager
    async def connect(wait=120, **servers):
        connected = Connected(servers, tmp_path / "workspace")
        await connected.start(wait)
        try:
            yield connected
        finally:
            await connected.close()

    return connect
