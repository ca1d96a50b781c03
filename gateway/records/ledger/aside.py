"""Rows that must not be lost, set aside in the store while the ledger is down. Any process may write them later."""

from contextlib import suppress

import msgspec

from gateway.errors import UnavailableError
from gateway.records.ledger.making import new_id
from gateway.records.ledger.rows import Rows
from gateway.store import Change, Store

_OWNER = "ledger"
_PREFIX = "aside:1:"
_ROWS_IN_A_RECORD = 200
_RECORDS_AT_ONCE = 50


class Aside:
    def __init__(self, store: Store, room: int) -> None:
        """A long outage must not fill the store, so it is given no more than `room` rows before any are taken back."""
        self.may_have_rows = True
        self._store = store
        self._room = room
        self._added = 0

    @property
    def is_full(self) -> bool:
        return self._added >= self._room

    async def add(self, rows: Rows) -> bool:
        """False if the store is away too, or is full."""
        change = Change(_OWNER)
        for start in range(0, max(len(rows.requests), len(rows.events)), _ROWS_IN_A_RECORD):
            end = start + _ROWS_IN_A_RECORD
            some = Rows(rows.requests[start:end], rows.events[start:end])
            change.put(_PREFIX + new_id("rows"), msgspec.json.encode(some))
        with suppress(UnavailableError):
            await self._store.commit(change)
            self._added += len(rows.requests) + len(rows.events)
            self.may_have_rows = True
            return True
        return False

    async def oldest(self) -> dict[str, Rows]:
        """By the names to `remove` them under."""
        added = self._added
        page = await self._store.scan(_OWNER, _PREFIX, limit=_RECORDS_AT_ONCE)
        if not page and added == self._added:
            self.may_have_rows = False
            self._added = 0
        return {record.name: msgspec.json.decode(record.value, type=Rows) for record in page}

    async def remove(self, names: list[str]) -> None:
        await self._store.commit(Change(_OWNER).delete(*names))
