"""What earlier formats stored with no word of its user: chains of responses, and replies kept for a repeat.

The upgrade lists each under the time at which its request ended. The ledger knows whose request that was. Where the
requests of several users fit, it is left alone, since nobody may lose anything to another's erasure.
"""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct

from gateway.records.ledger import Ledger
from gateway.records.ledger.reading import Filter
from gateway.records.ledger.rows import RequestSummary
from gateway.runs.engine import Engine
from gateway.session import layout
from gateway.store import Change, Store, User, users

OWNER = "unowned"

_ENDING_SECONDS = 2
"""The most by which a request's end may follow its last write."""
_SLACK_SECONDS = 0.001

Clock = Literal["written", "expires"]
"""Of a relayed response, only the time is known at which it expires, which is `sessions.ttl` later."""


class Unowned(Struct):
    home: str
    key: str | None = None
    tokens: tuple[int, int] | None = None
    """Of its request's input and output."""
    is_listed: bool = True

    def listing(self, clock: Clock, at: float, expires: float | None) -> Change:
        return Change(OWNER).put(f"{_name(clock, at)}:{self.home}", msgspec.json.encode(self), expires=expires)

    def fits(self, request: RequestSummary, at: float) -> bool:
        if self.key not in (None, request.key) or not _is_before_its_end(request, at):
            return False
        return self.tokens in (None, (request.input_tokens, request.output_tokens))


async def find_theirs(engine: Engine, ledger: Ledger, user: User) -> None:
    """Enter them in the user's index."""
    store = engine.store
    if not await store.scan(OWNER, "", limit=1):
        return
    offsets: dict[Clock, float] = {"written": 0, "expires": engine.config.sessions.ttl}
    async for page in ledger.rows_of("requests", user.key, user.name):
        for request in (msgspec.json.decode(row, type=RequestSummary) for row in page):
            for clock, offset in offsets.items():
                async for at, found in _near(store, request, clock, offset):
                    if found.fits(request, at) and await _fits_no_other(engine, ledger, found, at, request):
                        await _enter(store, user, found)


async def _near(
    store: Store, request: RequestSummary, clock: Clock, offset: float
) -> AsyncIterator[tuple[float, Unowned]]:
    after = _name(clock, request.created_at.timestamp() + offset)
    while page := await store.scan(OWNER, f"{clock}:", after, 10):
        for record in page:
            at = float(record.name.split(":")[1]) - offset
            if at > request.ended_at.timestamp() + _SLACK_SECONDS:
                return
            yield at, msgspec.json.decode(record.value, type=Unowned)
        after = page[-1].name


async def _fits_no_other(engine: Engine, ledger: Ledger, found: Unowned, at: float, own: RequestSummary) -> bool:
    since = datetime.fromtimestamp(at - engine.config.limits.turn_seconds, UTC)
    until = datetime.fromtimestamp(at, UTC)
    after = None
    while True:
        requests, after = await ledger.requests(
            Filter(key=found.key, since=since, until=until, after=after, limit=1000)
        )
        for each in requests:
            if each.upstream and found.fits(each, at) and (each.key, each.user) != (own.key, own.user):
                return False
        if after is None:
            return True


async def _enter(store: Store, user: User, found: Unowned) -> None:
    if not found.home.startswith(layout.HOMES):
        await store.commit(users.add_owner(Change(users.index_of(user.digest)), found.home, [None]))
    elif chain := await layout.load(store, found.home):
        await store.commit(*layout.linking(chain, [user.name], is_listed=found.is_listed))


def _is_before_its_end(request: RequestSummary, at: float) -> bool:
    end = request.ended_at.timestamp()
    return max(request.created_at.timestamp(), end - _ENDING_SECONDS) <= at <= end + _SLACK_SECONDS


def _name(clock: Clock, at: float) -> str:
    return f"{clock}:{at:018.6f}"
