"""The gateway's copy of a response that a provider stores. It says whose that is, and lets its chain go on elsewhere.

The provider has the response itself, so failing to store the copy is no reason to withhold it.
"""

import logging

import msgspec

from gateway.dialects.responses import objects
from gateway.dialects.responses.items import Item
from gateway.errors import GatewayError
from gateway.relay.relay import Relay
from gateway.runs.run import Run

log = logging.getLogger("toolway")


class RelayedCopy:
    """Each method takes bytes of the provider's reply, and returns them as the client is to get them."""

    def __init__(self, run: Run, relay: Relay, items: list[Item]) -> None:
        self._relay = relay
        self._run = run
        self._items = items
        self._provider_id: str | None = None
        self._is_adopted = False

    async def passing(self, data: bytes) -> bytes:
        """A provider stores a response even if its stream is dropped, so its owner is noted as soon as it has an id."""
        provider_id = None if self._provider_id else objects.id_in(data)
        if provider_id:
            try:
                await self._adopt(provider_id)
                await self._run.log.commit()
            except GatewayError as error:
                _warn(error)
        return self._under_our_id(data)

    async def last(self, data: bytes) -> bytes:
        """The copy is then stored with the run's end."""
        body = objects.response_in(data)
        gist = objects.gist_of(body) if body else None
        if body and gist:
            try:
                await self._keep(gist, bytes(body))
            except GatewayError as error:
                _warn(error)
        return self._under_our_id(data)

    async def _keep(self, gist: objects.Gist, body: bytes) -> None:
        if self._provider_id is None:
            await self._adopt(gist.id)
        if not self._is_adopted:
            return
        writer = self._run.log.writer
        if gist.store is False:  # some providers store nothing
            writer.run.upstream = None
        body = self._under_our_id(body)
        writer.keep("response", body)
        await self._run.engine.responses.index_items(writer, body)

    async def _adopt(self, provider_id: str) -> None:
        self._provider_id = provider_id
        relay = self._relay
        assert relay.route
        writer = self._run.log.writer
        writer.run.upstream = relay.route.upstream.name
        await self._run.engine.responses.adopt(writer, provider_id, relay.ask, self._items)
        self._is_adopted = True

    def _under_our_id(self, data: bytes) -> bytes:
        """Where the provider has given this response an earlier one's id."""
        ours = self._run.log.run.id
        if not self._is_adopted or self._provider_id == ours:
            return data
        return data.replace(msgspec.json.encode(self._provider_id), msgspec.json.encode(ours))


def _warn(error: GatewayError) -> None:
    log.warning("A relayed response was not recorded, so its key may be unable to read it: %s", error.message)
