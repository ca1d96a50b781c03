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
from msgspec import Struct

from gateway.config import Limits
from gateway.core.ask import Ask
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
from gateway.runs.records import DAY, RunRecord
from gateway.store import Change, Store
from gateway.store.users import commit_for

REPLAYED = {"idempotent-replayed": "true"}
FINGERPRINT = "fingerprint"
"""Of the request, under the owner `request:DIGEST`. Where it is empty, any request matches."""

_LONGEST_KEY = 256


class SentReply(Struct, frozen=True):
    status: int
    content_type: str
    body: bytes

    async def send_again(self, sink: Sink) -> None:
        sink.begin(self.status, {"content-type": self.content_type} | REPLAYED)
        await sink.end(self.body)


class Outcome(Struct, kw_only=True):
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


class Claim:
    def __init__(self, store: Store, policy: Policy, key: str, seconds: float, *, is_exclusive: bool) -> None:
        """`is_exclusive` is false for a key that two requests may share by chance."""
        self.name = f"request:{digest_of(policy.owner, key)}"
        self.home = policy.session.home if policy.session else self.name
        """In a session, the outcome is written together with the turn's messages, and goes with them."""
        self.earlier = Claimant()
        self.earlier_outcome = Outcome()
        self.outcome: Outcome | None = None
        """Set this before the run's last write."""
        self._store = store
        self._policy = policy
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
        self.earlier_outcome = msgspec.json.decode(outcome or b"{}", type=Outcome)

    async def take(self, run: RunRecord) -> SentReply | None:
        """Returns the reply to an earlier request, if it has one. Raises if that has side effects and no reply."""
        run.claim = (self.home, self.name)
        while not (self.earlier_outcome.reply or self.earlier.side_effects or self.earlier.is_deleted):
            if await self._try_write(run):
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
        if not await self._try_write(run):
            raise taken_over()

    def add_to(self, change: Change, run: RunRecord) -> Change:
        expires = time.time() + self._seconds
        if self._is_exclusive:
            change.expect(self.name, self._stored)
        change.put(self.name, _claimant(run), expires=expires)
        if self.outcome:
            change.put(outcome_name(self.name), msgspec.json.encode(self.outcome), expires=expires)
        return change

    async def refuse_a_repeat(self, *, is_marked: bool) -> None:
        """For the claim of a retry. Raises if an earlier try may have had side effects."""
        await self.load()
        earlier = self.earlier
        if not earlier.side_effects:
            return
        if self.earlier_outcome.report or (is_marked and not earlier.has_ended):
            raise SideEffectError("the first try at this request did not finish.", earlier.side_effects)
        # A request that is too fast is refused unread. So its retry looks like that of an earlier one with its words.
        meter = self._policy.meter
        may_follow_a_429 = meter and meter.was_lately_too_fast(self._policy.principal.key)
        if is_marked and not may_follow_a_429:
            cause = "this retry is the same as a request that has ended, and whose reply may have been lost."
            raise SideEffectError(cause, earlier.side_effects)

    async def forget_earlier(self) -> None:
        """For a first try that has failed. Its retry must not be taken for that of a request which has ended."""
        with suppress(UnavailableError):
            await self.load()
            if self.earlier.has_ended:
                change = Change(self.home).expect(self.name, self._stored)
                await self._store.commit(change.delete(self.name, outcome_name(self.name)))

    async def _try_write(self, run: RunRecord) -> bool:
        is_written = await commit_for(self._policy.person, self._store, self.add_to(Change(self.home), run))
        if is_written:
            self._stored = _claimant(run)
            self._is_written = True
        return is_written


@asynccontextmanager
async def claim_of_key(
    store: Store, limits: Limits, policy: Policy, key: str, request: Any, deadline: float
) -> AsyncIterator[Claim]:
    """`request` is plain data that holds everything that makes two requests the same."""
    if len(key) > _LONGEST_KEY:
        raise BadRequestError(f"Idempotency-Key is longer than {_LONGEST_KEY} characters.", param="Idempotency-Key")
    claim = Claim(store, policy, key, DAY, is_exclusive=True)
    fingerprint = hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest().encode()
    first = Change(claim.name).expect(FINGERPRINT, None).put(FINGERPRINT, fingerprint, expires=time.time() + DAY)
    if not await commit_for(policy.person, store, first):
        known = await store.value(claim.name, FINGERPRINT)
        if known and known != fingerprint:
            problem = "This Idempotency-Key was used with a different request. Use a new key for each new request."
            raise BadRequestError(problem, param="Idempotency-Key", code="idempotency_key_reused", status=422)
    async with in_turn(store, limits, claim, deadline):
        yield claim


def claim_of_retry(store: Store, limits: Limits, policy: Policy, ask: Ask) -> Claim:
    """SDKs retry after a time-out or a lost reply, where no error reaches them. They send no key, but mark the retry.

    So the request stands in for a key, from its first side effect on. Another client of the same caller may send the
    same request, so no reply is kept under it, and a retry is only refused.
    """
    key = hashlib.sha256(msgspec.json.encode([ask.fields, ask.options, ask.instructions, ask.storage])).hexdigest()
    return Claim(store, policy, key, limits.turn_seconds, is_exclusive=False)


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


def _claimant(run: RunRecord) -> bytes:
    has_ended = run.outcome in ("answered", "failed")
    return msgspec.json.encode(Claimant(run.id, run.side_effects, run.caller, has_ended))
