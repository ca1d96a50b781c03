"""The tapes that a process keeps in memory, so that a turn reads only what is new."""

from collections import OrderedDict
from time import monotonic

from msgspec import Struct

from gateway.session.tape import Tape

LARGEST_KEPT_BYTES = 32 << 20
"""A tape that weighs more than this in memory lets go of what is before its bookmark."""

_MOST_BYTES = 64 << 20
_KEPT_SECONDS = 120  # since it last grew. Another replica may have deleted it, and would not tell us.
_TAPE_OVERHEAD = 1000


class _Kept(Struct):
    tape: Tape
    size: int
    until: float


class Tapes:
    """By their sessions' uids. The one that has gone longest without growing is the first to go."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._size = 0

    def get(self, uid: str) -> Tape | None:
        kept = self._kept.get(uid)
        if kept and kept.until > monotonic():
            return kept.tape
        return None

    def keep(self, uid: str, tape: Tape) -> None:
        """Call it again when the tape has grown."""
        self.drop(uid)
        now = monotonic()
        # A huge tape counts for less than it weighs. Reading it again at every turn would take as much memory.
        size = min(tape.size + _TAPE_OVERHEAD, LARGEST_KEPT_BYTES)
        self._kept[uid] = _Kept(tape, size, now + _KEPT_SECONDS)
        self._size += size
        while self._size > _MOST_BYTES or next(iter(self._kept.values())).until <= now:
            self.drop(next(iter(self._kept)))

    def drop(self, uid: str) -> None:
        kept = self._kept.pop(uid, None)
        if kept:
            self._size -= kept.size
