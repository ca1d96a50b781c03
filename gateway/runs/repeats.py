"""Keeping a request that is sent again from repeating its work.

A request's `Claim` is a record under its Idempotency-Key, which names the run that has it and the side effects that
this has started. A repeat may take over a claim that has none. Every write expects the one before, so either the
takeover fails or the first run's side effect does.
"""

import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import monotonic
from typing import Any

import msgspec
from cachetools import LRUCache
from msgspec import Struct

from gateway.common.tasks import uninterrupted
from gateway.config import Limits
from gateway.core.ask import Ask
from gateway.core.encoding import canonical
from gateway.dialects.sink import Sink
from gateway.errors import (
    BadRequestError,
    ConflictError,
    GatewayError,
    GoneError,
    SideEffectError,
    TurnTimeoutError,
    UnavailableError,
)
from gateway.identity import Policy
from gateway.records import RequestActivity
from gateway.runs.records import DAY, RunRecord
from gateway.store import Change, Store
from gateway.store.users import commit_for

REPLAYED = {"idempotent-replayed": "true"}
FINGERPRINT = "fingerprint"
"""Of the request, under the owner `request:DIGEST`. Where it is empty, any request matches."""

RETRY_COUNT = "x-stainless-retry-count"

_LONGEST_KEY = 256
_MOST_TURNED_AWAY = 10_000
_TELLING_HEADERS = ("content-length", "user-agent", "x-user-id", "x-session-id")


class SentReply(Struct, frozen=True):
    status: int
    content_type: str
    body: bytes

    async def send_again(self, sink: Sink) -> None:
        sink.begin(self.status, {"content-type": self.content_type} | REPLAYED)
        await sink.end(self.body)


class ClaimOutcome(Struct, kw_only=True):
    reply: SentReply | None = None
    report: Any = None
    """The `gateway` object of a turn that failed after a side effect."""


class Claimant(Struct):
    run_id: str = ""
    side_effects: list[str] = []
    caller: str = ""
    has_ended: bool = False
    """Its client has been sent an answer or an error."""
    is_deleted: bool = False
    """Its response has been deleted, and the reply that was kept for a repeat with it."""
    began: float = 0
    is_retry: bool = False
    """Its SDK has marked it as one."""


class TurnedAway:
    """The first tries that this process has refused, perhaps unread, for being too many. They leave no claim, so their
    retries look like those of earlier requests with the same words. Only their paths and headers tell them apart."""

    def __init__(self) -> None:
        self._times: LRUCache[int, float] = LRUCache(_MOST_TURNED_AWAY)

    def add(self, request: RequestActivity) -> None:
        if request.headers.get(RETRY_COUNT) == "0":
            self._times[_looks_of(request)] = time.time()

    def latest_like(self, retry: RequestActivity) -> float:
        """When that was, or 0."""
        return self._times.get(_looks_of(retry), 0)


class Claim:
    def __init__(self, store: Store, policy: Policy, key: str, seconds: float, *, is_exclusive: bool) -> None:
        """`is_exclusive` is false for a key that two requests may share by chance."""
        self.name = f"request:{digest_of(policy.owner, key)}"
        self.home = policy.session.home if policy.session else self.name
        """In a session, the outcome is written together with the turn's messages, and goes with them."""
        self.earlier = Claimant()
        self.earlier_outcome = ClaimOutcome()
        self.outcome: ClaimOutcome | None = None
        """Set this before the run's last write."""
        self.is_retry = False
        self._began = time.time()
        self._store = store
        self._person = policy.person
        self._seconds = seconds
        self._is_exclusive = is_exclusive
        self._stored: bytes | None = None
        self._is_written = False

    @property
    def has_outcome(self) -> bool:
        return self.outcome is not None

    @property
    def is_taken(self) -> bool:
        """Whether this request has written it, or was about to."""
        return self._is_written or self.has_outcome

    async def load(self) -> None:
        self._stored, outcome = await self._store.get(self.home, self.name, outcome_name(self.name))
        self.earlier = msgspec.json.decode(self._stored or b"{}", type=Claimant)
        self.earlier_outcome = msgspec.json.decode(outcome or b"{}", type=ClaimOutcome)

    async def take(self, run: RunRecord) -> SentReply | None:
        """Returns the reply to an earlier request, if it has one. Raises if that has side effects and no reply."""
        run.claim = (self.home, self.name)
        while not (self.earlier_outcome.reply or self.earlier.side_effects or self.earlier.is_deleted):
            if await self._try_write(run, Change(self.home)):
                return None
            await self.load()
        if self.earlier.is_deleted:
            problem = "The response that this Idempotency-Key made has been deleted. Use a new key to make another."
            raise GoneError(problem, param="Idempotency-Key", code="response_deleted")
        if self.earlier_outcome.reply:
            return self.earlier_outcome.reply
        cause = "an earlier request with this Idempotency-Key ended without a reply."
        raise SideEffectError(cause, self.earlier.side_effects, self.earlier_outcome.report)

    async def write(self, run: RunRecord) -> None:
        if not await self._try_write(run, Change(self.home)):
            raise taken_over()

    async def write_side_effects(self, run: RunRecord) -> None:
        """Before the last of them starts. A proxy can keep a first try running beside its retry, and only the one that
        comes here first may go on. Two first tries are two requests."""
        if self._is_exclusive or self._is_written:
            await self.write(run)
            return
        at_start = self._stored
        while True:
            await self.load()
            other = self.earlier
            may_be_its_first_try = self.is_retry and self._stored != at_start
            may_be_its_retry = other.is_retry and other.began > self._began
            if other.side_effects and (may_be_its_first_try or may_be_its_retry):
                raise SideEffectError("another try at this request has overtaken this one.", other.side_effects)
            if await self._try_write(run, Change(self.home).expect(self.name, self._stored)):
                return

    def add_to(self, change: Change, run: RunRecord) -> Change:
        expires = time.time() + self._seconds
        if self._is_exclusive:
            change.expect(self.name, self._stored)
        change.put(self.name, self._claimant(run), expires=expires)
        if self.outcome:
            change.put(outcome_name(self.name), msgspec.json.encode(self.outcome), expires=expires)
        return change

    async def refuse_a_repeat(self, turned_away_at: float) -> None:
        """Raises if an earlier try may have had side effects. See `TurnedAway` for the time."""
        await self.load()
        earlier = self.earlier
        if not earlier.side_effects:
            return
        if self.earlier_outcome.report or (self.is_retry and not earlier.has_ended):
            raise SideEffectError("the first try at this request did not finish.", earlier.side_effects)
        if self.is_retry and turned_away_at <= earlier.began:
            cause = "this retry is the same as a request that has ended, and whose reply may have been lost."
            raise SideEffectError(cause, earlier.side_effects)

    @asynccontextmanager
    async def trying(self) -> AsyncIterator[None]:
        """If a first try fails inside, its retry must not be taken for that of a request which has ended."""
        try:
            yield
        except SideEffectError:
            raise  # it has been refused, and the claim that says why must stay
        except BaseException:
            if not (self.is_retry or self.is_taken):
                await uninterrupted(self._forget_earlier())
            raise

    async def _forget_earlier(self) -> None:
        with suppress(UnavailableError):
            await self.load()
            if self.earlier.has_ended and self.earlier.began < self._began:  # a later one may be its own retry
                change = Change(self.home).expect(self.name, self._stored)
                await self._store.commit(change.delete(self.name, outcome_name(self.name)))

    async def _try_write(self, run: RunRecord, change: Change) -> bool:
        is_written = await commit_for(self._person, self._store, self.add_to(change, run))
        if is_written:
            self._stored = self._claimant(run)
            self._is_written = True
        return is_written

    def _claimant(self, run: RunRecord) -> bytes:
        has_ended = run.outcome in ("answered", "failed")
        claimant = Claimant(run.id, run.side_effects, run.caller, has_ended, began=self._began, is_retry=self.is_retry)
        return msgspec.json.encode(claimant)


@asynccontextmanager
async def claim_of_key(
    store: Store, limits: Limits, policy: Policy, key: str, request: Any, deadline: float
) -> AsyncIterator[Claim]:
    """`request` is plain data that holds everything that makes two requests the same."""
    if len(key) > _LONGEST_KEY:
        raise BadRequestError(f"Idempotency-Key is longer than {_LONGEST_KEY} characters.", param="Idempotency-Key")
    claim = Claim(store, policy, key, DAY, is_exclusive=True)
    fingerprint = hashlib.sha256(canonical(request)).hexdigest().encode()
    first = Change(claim.name).expect(FINGERPRINT, None).put(FINGERPRINT, fingerprint, expires=time.time() + DAY)
    if not await commit_for(policy.person, store, first):
        known = await store.value(claim.name, FINGERPRINT)
        if known and known != fingerprint:
            problem = "This Idempotency-Key was used with a different request. Use a new key for each new request."
            raise BadRequestError(problem, param="Idempotency-Key", code="idempotency_key_reused", status=422)
    async with in_turn(store, limits, claim, deadline):
        yield claim


def claim_of_retry(store: Store, limits: Limits, policy: Policy, request: Any, retry_count: str) -> Claim:
    """SDKs retry after a time-out or a lost reply, where no error reaches them. They send no key, but mark the retry.

    So the request stands in for a key, from its first side effect on. Another client of the same caller may send the
    same request, so no reply is kept under it, and a retry is only refused.
    """
    key = hashlib.sha256(msgspec.json.encode(request)).hexdigest()
    claim = Claim(store, policy, key, limits.turn_seconds, is_exclusive=False)
    claim.is_retry = retry_count != "0"
    return claim


@asynccontextmanager
async def in_turn(store: Store, limits: Limits, claim: Claim, deadline: float) -> AsyncIterator[None]:
    """Wait for any request in flight under this claim, or for its replica to die, and read what it left."""
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(store.lease(claim.name, deadline - monotonic()))
        except TimeoutError:
            raise TurnTimeoutError.after(limits.turn_seconds) from None
        await claim.load()
        yield


async def delete_reply(store: Store, run: RunRecord) -> None:
    """Of a response that is being deleted. Its key stays taken, or a late repeat would do the work again."""
    if run.claim is None:
        return
    home, name = run.claim
    while found := await store.scan(home, name, limit=1):
        [stored] = found
        if stored.name != name or msgspec.json.decode(stored.value, type=Claimant).run_id != run.id:
            return
        marker = msgspec.json.encode(Claimant(caller=run.caller, is_deleted=True))
        change = Change(home, even_when_full=True).expect(name, stored.value).delete(outcome_name(name))
        if await store.commit(change.put(name, marker, expires=stored.expires)):
            return


def taken_over() -> GatewayError:
    problem = "A repeat of this request, or another replica, has taken it over. Send it again for that one's reply."
    return ConflictError(problem, code="taken_over")


def sameness_of(ask: Ask) -> list[object]:
    """All that makes two requests the same."""
    options = {name: value for name, value in msgspec.structs.asdict(ask.options).items() if value is not None}
    options.pop("no_cache", None)  # browsers and proxies add its header by themselves
    return [ask.api, {name: ask.get(name) for name in ask.fields}, options, ask.is_side_task]


def digest_of(caller: str, key: str) -> str:
    return hashlib.sha256(f"{caller}\0{key}".encode()).hexdigest()[:32]


def outcome_name(claim_name: str) -> str:
    return f"{claim_name}:outcome"


def _looks_of(request: RequestActivity) -> int:
    return hash((request.key, request.path, *map(request.headers.get, _TELLING_HEADERS)))
