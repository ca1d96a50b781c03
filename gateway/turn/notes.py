"""What a turn keeps for a while outside the tape. A note is private to its caller, and goes with its tape."""

from gateway.access import Grant
from gateway.session import Session
from gateway.store import Store

DAY = 86400


class Notes:
    """A `kind` carries the version of its format, as in `steps:1`."""

    def __init__(self, store: Store, grant: Grant, own_tape: Session | None = None) -> None:
        self._store = store
        self._grant = grant
        self._group = own_tape.record.uid if own_tape else grant.note_group

    async def put(self, kind: str, name: str, value: bytes, seconds: float = DAY) -> None:
        await self._store.put_note(self._address(kind, name), value, seconds, group=self._group)

    async def get(self, kind: str, name: str) -> bytes | None:
        return await self._store.get_note(self._address(kind, name))

    def _address(self, kind: str, name: str) -> str:
        return f"{kind}:{self._grant.owner}:{name}"
