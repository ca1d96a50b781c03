"""Writing many small changes in few commits, for as long as this process is the one that upgrades."""

import secrets

from gateway.errors import UnavailableError
from gateway.store import Change, Store
from gateway.store.base import PIECE_BYTES

_OWNER = "upgrade"
_STAGE = "stage"
"""Who is copying, or that all has been copied."""
_COPIED = b"copied"
_RECORDS_AT_ONCE = 400


class Writer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._name = secrets.token_hex(8).encode()
        self._waiting: list[Change] = []
        self._records = 0
        self._bytes = 0

    async def begin(self) -> bool:
        """False if nothing is left to copy."""
        stage = await self.store.value(_OWNER, _STAGE)
        if stage == _COPIED:
            return False
        await self._commit(Change(_OWNER).expect(_STAGE, stage).put(_STAGE, self._name))
        return True

    async def add(self, *changes: Change) -> None:
        """They are made in order, by `flush` at the latest."""
        for change in changes:
            if self._waiting and self._waiting[-1].owner == change.owner:
                self._waiting[-1].records += change.records
            else:
                self._waiting.append(change)
            self._records += len(change.records)
            self._bytes += sum(len(record.value) for record in change.records)
        if self._records >= _RECORDS_AT_ONCE or self._bytes >= PIECE_BYTES // 2:
            await self.flush()

    async def flush(self) -> None:
        """A process that stood still may have lost its lease, and must not write over what has happened since."""
        await self._commit(Change(_OWNER).expect(_STAGE, self._name), *self._waiting)
        self._waiting = []
        self._records = 0
        self._bytes = 0

    async def finish(self) -> None:
        await self.flush()
        await self._commit(Change(_OWNER).expect(_STAGE, self._name).put(_STAGE, _COPIED))

    async def _commit(self, *changes: Change) -> None:
        if not await self.store.commit(*changes):
            raise UnavailableError("Another process has taken the upgrade over.")
