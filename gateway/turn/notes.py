"""What a turn keeps for a while outside the tape. A note is private to its caller, and goes with its tape."""

import time

from gateway.store import Change, Store
from gateway.turn.turn import Turn

_DAY = 86400


class Notes:
    def __init__(self, store: Store, turn: Turn) -> None:
        self._store = store
        self._turn = turn

    async def put(self, kind: str, name: str, value: bytes, seconds: float = _DAY) -> None:
        change = Change(self._home).put(self._name(kind, name), value, expires=time.time() + seconds)
        await self._store.commit(change)

    async def get(self, kind: str, *names: str) -> list[bytes | None]:
        return await self._store.get(self._home, *(self._name(kind, name) for name in names))

    @property
    def _home(self) -> str:
        turn = self._turn
        session = turn.chain if turn.chain and turn.is_taped else turn.policy.session
        return session.home if session else f"caller:{turn.policy.owner}"

    def _name(self, kind: str, name: str) -> str:
        return f"{kind}:{self._turn.policy.owner}:{name}"
