"""Following a call to its result, or to a question that ends the request.

In the older protocol a question goes down the request's stream. In the newer one it is the request's answer, and the
client sends the request again, perhaps to another replica. The call is not made again: it goes on where it began, and
leaves each outcome in the store as a `Round`. The client's `requestState` only names the round that it answers.

| record in the caller's home | holds |
|---|---|
| `mcp-round:CALL.N` | The call's Nth question, or its end |
| `mcp-answered:CALL.N` | That a request has answered it. No second one can. |
| `mcp-progress:CALL` | Its latest progress |
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from mcp import types

from gateway.api.mcp_server import calls, questions
from gateway.api.mcp_server.calls import McpCall, Progress
from gateway.api.mcp_server.messages import Json, McpRequest, ProtocolError, WithdrawnError
from gateway.common.tasks import uninterrupted
from gateway.core.encoding import canonical
from gateway.errors import GatewayError, UnavailableError
from gateway.executor import Approval
from gateway.store import Change
from gateway.store.users import ErasedError

_SPARE_SECONDS = 60
_POLL_SECONDS = 0.05
_POLLS_BETWEEN_CHECKS = 4
_GONE = "The gateway stopped while this call was under way, so it may or may not have taken effect."


class Round(msgspec.Struct, omit_defaults=True):
    subject: str
    """A digest of what the call asks for."""
    result: Json | None = None
    error: Json | None = None
    approval_id: str | None = None
    """Of the wait whose question the result holds."""


async def run(request: McpRequest, work: Callable[[McpCall], Awaitable[Json]]) -> Json:
    """The result of `work`, or a question of its."""
    state = request.params.get("requestState")
    if state is not None and request.client.is_modern:
        return await _resume(request, state)
    call = McpCall(request)
    call.start(work)
    is_held = False
    try:
        while True:
            news = await call.next()
            if isinstance(news, dict):
                return news
            if isinstance(news, Progress):
                await calls.tell_progress(request, news)
            elif news and not await _ask_in_place(request, news):
                result = await _HeldCall(call).hold(news)
                is_held = True
                return result
    finally:
        if not is_held:
            await call.stop()


async def _ask_in_place(request: McpRequest, approval: Approval) -> bool:
    """False where the request has to end for the question to be asked."""
    if not request.client.is_modern:
        assert request.send
        await request.send({"jsonrpc": "2.0", "id": approval.id, **questions.as_elicitation(request, approval)})
        return True
    ahead = (request.params.get("inputResponses") or {}).pop(_key_of(approval), None)
    if ahead is not None:
        await questions.take_answer(request, approval.id, ahead)
    return ahead is not None


class _HeldCall:
    """A call whose first request has ended. Like that request, it has a place in the gate."""

    def __init__(self, call: McpCall) -> None:
        self._call = call
        self._request = call.request
        self._services = call.request.services
        self._id = secrets.token_hex(16)
        self._subject = _subject_of(call.request)
        self._rounds = 0
        self._is_stopped = False

    async def hold(self, approval: Approval) -> Json:
        first = self._asking(approval)
        await self._add(first)
        self._services.gate.enter(self._stop, even_if_full=True)
        self._call.cancellation = _cancellation(self._id)
        self._services.background.start(self._go_on())
        assert first.result
        return first.result

    def _stop(self, _: GatewayError) -> None:
        self._is_stopped = True

    async def _go_on(self) -> None:
        try:
            async with self._services.store.lease(_lease(self._id), even_when_full=True):
                with suppress(WithdrawnError, ErasedError):
                    await self._add(await self._last_round())
        finally:
            try:
                await self._call.stop()
            finally:
                self._services.gate.leave(self._stop)

    async def _last_round(self) -> Round:
        try:
            return Round(self._subject, await self._follow())
        except WithdrawnError:
            raise
        except ProtocolError as error:
            return Round(self._subject, error=error.error)
        except Exception as error:
            return Round(self._subject, error=ProtocolError.internal(error).error)

    async def _follow(self) -> Json:
        while not (self._is_stopped or await self._is_in_the_way()):
            news = await self._call.next()
            if isinstance(news, dict):
                return news
            if isinstance(news, Progress):
                with suppress(UnavailableError):
                    await self._put(f"mcp-progress:{self._id}", news)
            elif news:
                await self._add(self._asking(news))
        raise UnavailableError(_GONE)

    async def _is_in_the_way(self) -> bool:
        """A gateway that is stopping does not wait for an answer that may never come."""
        if not self._services.gate.closed:
            return False
        return not await self._services.store.value(self._request.home, f"mcp-answered:{self._id}.{self._rounds - 1}")

    def _asking(self, approval: Approval) -> Round:
        result = {
            "resultType": "input_required",
            "inputRequests": {_key_of(approval): questions.as_elicitation(self._request, approval)},
            "requestState": f"{self._id}.{self._rounds}",
        }
        return Round(self._subject, result, approval_id=approval.id)

    async def _add(self, outcome: Round) -> None:
        await self._put(f"mcp-round:{self._id}.{self._rounds}", outcome)
        self._rounds += 1

    async def _put(self, name: str, value: Any) -> None:
        change = Change(self._request.home).put(name, msgspec.json.encode(value), expires=_expiry(self._request))
        await self._request.commit(change)


async def _resume(request: McpRequest, state: str) -> Json:
    asked = await _read(request, state[:100])
    if asked is None or not (asked.result and asked.approval_id) or asked.subject != _subject_of(request):
        raise ProtocolError(types.INVALID_PARAMS, "The requestState has expired, or is not of this request.")
    [key] = asked.result["inputRequests"]
    given = (request.params.get("inputResponses") or {}).get(key)
    if given is None:
        return asked.result
    answered = f"mcp-answered:{state}"
    only_once = Change(request.home).expect(answered, None).put(answered, b"1", expires=_expiry(request))
    if not await request.commit(only_once):
        raise ProtocolError(types.INVALID_PARAMS, "This question has been answered already, so nothing ran again.")
    call_id, _, number = state.partition(".")
    following = f"{call_id}.{int(number) + 1}"
    try:
        await questions.take_answer(request, asked.approval_id, given)
        outcome = await _wait_for(request, call_id, following)
    except (asyncio.CancelledError, WithdrawnError):
        with suppress(UnavailableError):
            await uninterrupted(calls.cancel(request, _cancellation(call_id)))
        raise
    if not outcome.approval_id:
        with suppress(UnavailableError):
            await request.services.store.commit(
                Change(request.home).delete(f"mcp-round:{following}", f"mcp-progress:{call_id}")
            )
    if outcome.error:
        raise ProtocolError(**outcome.error)
    assert outcome.result is not None
    return outcome.result


async def _wait_for(request: McpRequest, call_id: str, state: str) -> Round:
    store = request.services.store
    began = time.time()
    told = await store.value(request.home, f"mcp-progress:{call_id}")
    misses = 0
    while misses < 2:  # the first may come before the lease is taken, or just after the round was written
        for _ in range(_POLLS_BETWEEN_CHECKS):
            await asyncio.sleep(_POLL_SECONDS)
            if outcome := await _read(request, state):
                return outcome
        if await calls.is_cancelled(request, began):
            raise WithdrawnError
        progress = await store.value(request.home, f"mcp-progress:{call_id}")
        if progress and progress != told:
            told = progress
            await calls.tell_progress(request, msgspec.json.decode(progress, type=Progress))
        with suppress(TimeoutError):
            async with store.lease(_lease(call_id), wait=0, even_when_full=True):
                misses += 1
    raise ProtocolError(types.INTERNAL_ERROR, _GONE)


async def _read(request: McpRequest, state: str) -> Round | None:
    stored = await request.services.store.value(request.home, f"mcp-round:{state}")
    return msgspec.json.decode(stored, type=Round) if stored else None


def _key_of(approval: Approval) -> str:
    """A confirmation's cannot be guessed, so it cannot be given before the user has seen the call."""
    return approval.label or approval.id


def _subject_of(request: McpRequest) -> str:
    asked = [request.method, *(request.params.get(name) or None for name in ("name", "uri", "arguments"))]
    return request.record_name("subject", hashlib.sha256(canonical(asked)).hexdigest())


def _expiry(request: McpRequest) -> float:
    return time.time() + request.services.config.approvals.timeout + _SPARE_SECONDS


def _cancellation(call_id: str) -> str:
    return f"{calls.CANCELLED}:{call_id}"


def _lease(call_id: str) -> str:
    return f"mcp-call:{call_id}"
