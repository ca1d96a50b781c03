"""All the configured APIs, as one source of tools."""

import asyncio
from collections.abc import Callable, Mapping

from gateway.errors import ConfigError
from gateway.tools.openapi.settings import OpenApiSettings
from gateway.tools.source import LeftOut, Registry, ToolSource, alias
from gateway.toolspec import ToolError, in_thread

FETCH_SECONDS = 10
FIRST_RETRY_SECONDS = 1
LAST_RETRY_SECONDS = 30
EVERY_OPERATION = "*"


class OpenApiSource(ToolSource):
    def __init__(
        self, apis: Mapping[str, OpenApiSettings], registry: Registry, check: Callable[[str, list[str]], None]
    ) -> None:
        """`check` is given an API's name and the tool names of all its operations, before any is offered."""
        self._apis = apis
        self._registry = registry
        self._check = check
        self._left_out: dict[str, list[LeftOut]] = {}
        self._retries: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """A document that cannot be used stops start-up. One whose URL does not answer is tried again."""
        for name in self._apis:
            if not await self._load(name):
                self._retries.append(asyncio.create_task(self._keep_trying(name)))

    async def close(self) -> None:
        for task in self._retries:
            task.cancel()
        await asyncio.gather(*self._retries, return_exceptions=True)

    def left_out(self) -> list[LeftOut]:
        return [each for some in self._left_out.values() for each in some]

    async def _keep_trying(self, name: str) -> None:
        pause, loaded = FIRST_RETRY_SECONDS, False
        while not loaded:
            await asyncio.sleep(pause)
            pause = min(2 * pause, LAST_RETRY_SECONDS)
            try:
                loaded = await self._load(name)
            except ConfigError as error:
                self._report(name, {EVERY_OPERATION: str(error)})

    async def _load(self, name: str) -> bool:
        from gateway.tools.openapi.api import make_tools, read_document
        from gateway.tools.openapi.document import UnusableApiError

        api = self._apis[name]
        try:
            async with asyncio.timeout(FETCH_SECONDS if api.spec_is_url else None):
                document = await read_document(api)
            made = await in_thread(lambda: make_tools(name, api, document))
        except UnusableApiError as error:
            raise ConfigError(f"openapi.{name}.spec cannot be used: {error}.") from None
        except (ToolError, TimeoutError) as error:
            why = str(error) or f"It did not answer within {FETCH_SECONDS} s."
            self._report(name, {EVERY_OPERATION: f"the document could not be fetched. {why}"})
            return False

        self._check(name, [alias(name, called) for called in made])
        wanted = {called: tool for called, tool in made.items() if tool is not None}
        reasons = {} if wanted else {EVERY_OPERATION: "no operation of the document passes `include` and `exclude`"}
        for called, tool in wanted.items():
            if isinstance(tool, str):
                reasons[called] = tool
                continue
            try:
                self._registry.add(tool)
            except ConfigError as error:
                reasons[called] = str(error)
        self._report(name, reasons)
        return True

    def _report(self, name: str, reasons: Mapping[str, str]) -> None:
        now = [LeftOut(f"API {name}", *each) for each in reasons.items()]
        if now != self._left_out.get(name):
            for each in now:
                each.warn()
        self._left_out[name] = now
