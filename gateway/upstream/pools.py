"""Which member of a pool serves a conversation."""

import hashlib
import math
from collections.abc import Callable

from cachetools import LRUCache
from msgspec import Struct

from gateway.upstream.client import Upstream

_MOST_MOVED = 10_000


class Affinity(Struct, frozen=True):
    """What keeps a conversation on one member, where its prompt is cached and its reasoning can be read."""

    key: Callable[[], str]
    """Names the conversation. It is called only where there is a pool."""
    last_upstream: str | None = None


class Placement:
    def __init__(self) -> None:
        self._moved: LRUCache[bytes, str] = LRUCache(_MOST_MOVED)
        """Conversations that had to leave their first choice. They stay where they went."""

    def order(self, members: list[Upstream], conversation: bytes, last_upstream: str | None) -> list[Upstream]:
        """Best first. Every replica finds the same order, and a new member takes only its share from the others."""
        home = last_upstream or self._moved.get(conversation)
        return sorted(members, key=lambda member: (member.name != home, _distance(member, conversation)))

    def note_move(self, conversation: bytes, upstream: Upstream) -> None:
        self._moved[conversation] = upstream.name


def _distance(member: Upstream, conversation: bytes) -> float:
    """Weighted rendezvous hashing: a member is the nearest for a share of conversations that follows its weight."""
    digest = hashlib.sha256(conversation + member.name.encode()).digest()
    draw = (int.from_bytes(digest[:6]) + 1) / 2**48
    return -math.log(draw) / member.settings.weight
