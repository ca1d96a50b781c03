"""What a turn keeps for a while outside the tape. A note is private to its caller, and goes with its tape."""

import time

from gateway.session import Session
from gateway.store import Change, Store
from gateway.store.users import caller_home, commit_for
from gateway.turn.turn import Turn

_DAY = 86400


class Notes:
    def __init__(self, store: Store, turn: Turn) -> None:
        self._store = store
        self._turn = turn

    async def put(self, kind: str, name: str, value: bytes, seconds: float = _DAY) -> None:
        change = Change(self._home).put(self._name(kind, name), value, expires=time.time() + seconds)
        await commit_for(self._turn.policy.person, self._store, change)

    async def get(self, kind: str, *names: str) -> list[bytes | None]:
        return await self._store.get(self._home, *(self._name(kind, name) for name in names))

    @property
    def _session(self) -> Session | None:
        turn = self._turn
        return turn.chain if turn.chain and turn.is_taped else turn.policy.session

    @property
    def _home(self) -> str:
        session = self._session
        return session.home if session else caller_home(self._turn.policy.owner)

    def _name(self, kind: str, name: str) -> str:
        return f"{kind}:{self._turn.policy.owner}:{name}"
