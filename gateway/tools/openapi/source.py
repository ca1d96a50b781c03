"""A configured API, as a source of tools."""

import asyncio
from collections.abc import Callable

from gateway.errors import ConfigError
from gateway.tools.openapi.settings import OpenApiSettings
from gateway.tools.source import Registry, Source, alias
from gateway.toolspec import ToolError, in_thread

FIRST_RETRY_SECONDS = 1
LAST_RETRY_SECONDS = 30
EVERY_OPERATION = "*"


class Api(Source):
    def __init__(
        self, name: str, settings: OpenApiSettings, registry: Registry, check: Callable[[str, list[str]], None]
    ) -> None:
        """`check` is given the API's name and the tool names of all its operations, before any is offered."""
        super().__init__("API", name)
        self._settings = settings
        self._registry = registry
        self._check = check
        self._retrying: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """A document that cannot be used stops start-up. One whose URL does not answer is tried again."""
        if not await self._load():
            self._retrying = asyncio.create_task(self._keep_trying())

    async def close(self) -> None:
        if self._retrying:
            self._retrying.cancel()
            await asyncio.gather(self._retrying, return_exceptions=True)

    async def _keep_trying(self) -> None:
        pause = FIRST_RETRY_SECONDS
        loaded = False
        while not loaded:
            await asyncio.sleep(pause)
            pause = min(2 * pause, LAST_RETRY_SECONDS)
            try:
                loaded = await self._load()
            except ConfigError as error:
                self.leave_out({EVERY_OPERATION: str(error)})

    async def _load(self) -> bool:
        from gateway.tools.openapi.api import make_tools, read_document
        from gateway.tools.openapi.document import UnusableApiError

        name = self.name
        api = self._settings
        try:
            document = await read_document(api)
            made = await in_thread(lambda: make_tools(name, api, document))
        except UnusableApiError as error:
            raise ConfigError(f"openapi.{name}.spec cannot be used: {error}.") from None
        except ToolError as error:
            self.leave_out({EVERY_OPERATION: f"the document could not be fetched. {error}"})
            return False

        self._check(name, [alias(name, called) for called in made])
        wanted = {called: tool for called, tool in made.items() if tool is not None}
        reasons = {} if wanted else {EVERY_OPERATION: "no operation of the document passes `include` and `exclude`"}
        for called, tool in wanted.items():
            if isinstance(tool, str):
                reasons[called] = tool
                continue
            try:
                self._registry.add(tool, self)
            except ConfigError as error:
                reasons[called] = str(error)
        self.leave_out(reasons)
        return True
