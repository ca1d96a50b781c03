"""The connections that callers have to themselves: so many at most, and each only while it is in use."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gateway.tools.mcp.connection import Connection
from gateway.tools.mcp.settings import McpServerSettings
from gateway.toolspec import ToolError

Account = tuple[str, str | None]
"""A key's name and a user."""


class Owner(NamedTuple):
    place: Path | None
    """None where the server holds no state, or the configuration shares it."""
    account: Account | None
    """None where the server is not told who the user is."""


@dataclass(eq=False)
class Held:
    owner: Owner
    connection: Connection
    proof: tuple[str | None, ...]
    """The user's credentials, as they were when it was opened."""
    is_anonymous: bool = False
    """Its place is neither a session's nor a user's, so it is the least likely to be needed again."""
    is_place_deleted: Callable[[], Awaitable[bool]] | None = None
    callers: set[Account] = field(default_factory=set)
    uses: int = 0
    expiry: asyncio.TimerHandle | None = None


class Pool:
    def __init__(self, name: str, settings: McpServerSettings, on_drop: Callable[[Held], None]) -> None:
        self._name = name
        self._settings = settings
        self._on_drop = on_drop
        self._held: dict[Owner, Held] = {}
        """The one that was used last comes last."""
        self._retired: set[Held] = set()
        """They take no new request, and close once those under way have ended."""
        self._closing: set[asyncio.Task[None]] = set()
        self._freed = asyncio.Event()

    def __iter__(self) -> Iterator[Held]:
        return iter([*self._held.values(), *self._retired])

    def __contains__(self, held: Held) -> bool:
        return self._held.get(held.owner) is held

    def __len__(self) -> int:
        return len(self._held) + len(self._retired)

    def get(self, owner: Owner) -> Held | None:
        return self._held.get(owner)

    def make_room(self) -> bool:
        """For one more, if need be by closing the one that has been idle longest. False if all are in use."""
        if len(self) < self._settings.most_connections:
            return True
        idle = [held for held in self._held.values() if not held.uses]
        if idle:
            self.drop(next((held for held in idle if held.is_anonymous), idle[0]))
        return bool(idle)

    async def one_is_free(self, deadline: float) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                await self._freed.wait()
        except TimeoutError:
            raise ToolError(
                f"All {len(self)} connections to the MCP server {self._name} are in use (its max_connections), "
                "so nothing was run. Try again later."
            ) from None

    def add(self, held: Held) -> Held:
        self._held[held.owner] = held
        return held

    def move(self, held: Held, owner: Owner) -> None:
        """Give it another owner, unless that has a connection already."""
        if owner not in self._held and held in self:
            del self._held[held.owner]
            held.owner = owner
            self.add(held)

    @contextmanager
    def using(self, held: Held) -> Iterator[None]:
        if held.expiry:
            held.expiry.cancel()
        held.uses += 1
        try:
            yield
        finally:
            held.uses -= 1
            if not held.uses:
                self._rest(held)

    def _rest(self, held: Held) -> None:
        if held in self._retired:
            self.drop(held)
        elif held in self:
            self._held[held.owner] = self._held.pop(held.owner)
            held.expiry = asyncio.get_running_loop().call_later(self._settings.idle_timeout, self.drop, held)
        self._wake()

    def retire(self, held: Held) -> None:
        if not held.uses:
            self.drop(held)
        elif held in self:
            self._retired.add(self._held.pop(held.owner))

    async def retire_those_of_deleted_places(self) -> None:
        """The store is asked, since any replica or command may have deleted a session."""
        for held in list(self._held.values()):
            is_deleted = held.owner.place and held.is_place_deleted and await held.is_place_deleted()
            if is_deleted and held in self:
                self.retire(held)

    def drop(self, held: Held) -> None:
        """Close it now, even under a request."""
        if held in self:
            del self._held[held.owner]
        self._retired.discard(held)
        if held.expiry:
            held.expiry.cancel()
        closing = asyncio.create_task(held.connection.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        self._on_drop(held)
        self._wake()

    def _wake(self) -> None:
        self._freed.set()
        self._freed.clear()

    async def close(self) -> None:
        for held in self:
            self.drop(held)
        await asyncio.gather(*self._closing)
