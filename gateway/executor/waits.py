"""Calls that wait for a person. They wait in the store, so that any replica can list and answer them.

A wait lies in the home of its background run, or else is its own home. Either way the owner `wait:ID` leads to it.

| record in the home | holds |
|---|---|
| `wait:ID` | The `Wait`, while it is open. It is due when its time is up, which lists all open ones in order. |
| `wait-messages:ID` | The conversation that led to it. It is apart, so that listing thousands reads none of this. |
| `answer:ID` | The `Answer`. It can be written only once. |
"""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from gateway.common.heavy import off_loop_if_heavy
from gateway.common.redaction import Secrets
from gateway.common.tasks import uninterrupted
from gateway.config import DEFAULT_KEY, ApprovalSettings
from gateway.core.messages import Message, text_of
from gateway.errors import ConflictError, NotFoundError, UnavailableError
from gateway.executor.calls import Approval, CallSite, ToolCall
from gateway.jobs import Job, Queue, Webhooks
from gateway.jobs.queue import RUN
from gateway.records import Recorder
from gateway.session.records import Untrusted
from gateway.store import Change, Store
from gateway.store.users import commit_for
from gateway.toolspec import ToolError

KIND = "wait"
HOME = "home"

_POLL_SECONDS = 0.2
_MESSAGES_SHOWN = 20
_CHARS_SHOWN = 4000
_MOST_LISTED = 1_000_000
_ANSWER_SECONDS = 30 * 86400  # a run that was put down may be long in coming back for its answer
_SPARE_SECONDS = 60


class Decision(msgspec.Struct, forbid_unknown_fields=True):
    approve: bool
    """True lets the call run. False gives the model an error result."""
    reason: str | None = None
    """Why. It goes into the audit trail, and the model is told the reason for a refusal."""


class Wait(msgspec.Struct):
    approval: Approval
    home: str
    asked_at: float


class Answer(msgspec.Struct):
    approve: bool
    reason: str | None = None
    decided_by: str | None = None
    """The name of the approver's key. None where time ran out."""
    waited: float = 0
    """Seconds since the question."""
    arguments: dict[str, Any] | None = None
    """As the approver saw them. Only for a run that was put down, whose hooks run again and may give others."""

    def enforce(self) -> None:
        if not self.approve:
            raise ToolError(f"The call was not approved, and did not run. {self.reason or ''}".strip())


class Waits:
    def __init__(
        self,
        store: Store,
        settings: ApprovalSettings,
        secrets: Secrets,
        recorder: Recorder,
        queue: Queue,
        webhooks: Webhooks,
    ) -> None:
        self.can_go_on: Callable[[str], Awaitable[bool]] | None = None
        """Tells whether the background run of this id is still there to hear an answer."""
        self._ledger = recorder.ledger
        self._store = store
        self._settings = settings
        self._secrets = secrets
        self._queue = queue
        self._webhooks = webhooks

    # For the approver

    async def pending(self) -> list[Approval]:
        """Oldest first."""
        records = await self._store.due(KIND, math.inf, _MOST_LISTED)
        now = time.time()
        return [_decode(record.value).approval for record in records if record.due and record.due > now]

    async def get(self, approval_id: str) -> Approval:
        return (await self._find(approval_id)).approval

    async def conversation(self, approval_id: str) -> list[Message]:
        """The latest messages before the call, as text."""
        stored = await self._store.value(await self._home_of(approval_id), messages_name(approval_id))
        return msgspec.json.decode(stored or b"[]", type=list[Message])

    async def decide(
        self, approval_id: str, approve: bool, reason: str | None = None, *, by: str = DEFAULT_KEY
    ) -> None:
        """`by` names who decided, for the audit trail."""
        wait = await self._find(approval_id)
        if not await self._is_heard(wait.approval):
            await self.withdraw(wait.home, approval_id)
            problem = "This call can no longer run: its turn has ended. Nothing was decided."
            raise NotFoundError(problem, param="id", code="turn_ended")
        answer = Answer(approve, reason, by, time.time() - wait.asked_at)
        if approve and wait.approval.response_id:
            answer.arguments = wait.approval.arguments
        if not await self._settle(wait, answer):
            raise ConflictError("This approval has already been decided.", param="id")

    # For the call

    async def ask(
        self, site: CallSite, call: ToolCall, caused_by: Untrusted | None, announce: Callable[[Approval], None]
    ) -> Answer | None:
        """Put the call before an approver. None: its run is to be put down, and is woken by the answer."""
        resumable = site.resumable(call.ctx.call_id)
        if resumable is None:
            return await self._ask_in_place(site, call, caused_by, announce)
        wait = self._new(resumable.approval_id, resumable.home, call, caused_by, self._settings.timeout)
        wait.approval.response_id = resumable.response_id
        if resumable.announced:
            wait = Wait(resumable.announced, wait.home, resumable.announced.expires_at - self._settings.timeout)
        answer = await self._answer_to(wait)
        if answer is None and not resumable.announced:
            await site.before_asking()
            await self._open(wait, site, call)
            announce(wait.approval)
        return answer

    async def is_open(self, home: str, approval: Approval) -> bool:
        """Nobody has decided, and there is still time to."""
        return time.time() < approval.expires_at and not await self._store.value(home, answer_name(approval.id))

    async def withdraw(self, home: str, approval_id: str) -> None:
        closing = Change(home).delete(wait_name(approval_id), messages_name(approval_id))
        await self._store.commit(closing, Change(wait_name(approval_id)).delete(HOME))

    async def _ask_in_place(
        self, site: CallSite, call: ToolCall, caused_by: Untrusted | None, announce: Callable[[Approval], None]
    ) -> Answer:
        """A task that is killed cannot withdraw its question, but it does lose the lease."""
        approval_id = f"apr_{secrets.token_hex(12)}"
        seconds = min(self._settings.timeout, site.seconds_left())
        wait = self._new(approval_id, wait_name(approval_id), call, caused_by, seconds)
        async with self._store.lease(wait.home):
            try:
                with site.waiting_for_a_person():
                    await self._open(wait, site, call)
                    announce(wait.approval)
                    return await self._poll(wait)
            finally:
                with suppress(UnavailableError):
                    await uninterrupted(self.withdraw(wait.home, approval_id))

    async def _poll(self, wait: Wait) -> Answer:
        while True:
            try:
                if answer := await self._answer_to(wait):
                    return answer
            except UnavailableError:
                if time.time() >= wait.approval.expires_at:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    def _new(self, approval_id: str, home: str, call: ToolCall, caused_by: Untrusted | None, seconds: float) -> Wait:
        now = time.time()
        approval = Approval(
            id=approval_id,
            tool_name=call.name,
            arguments=self._secrets.redact_data(call.arguments),
            session_id=call.ctx.session_id,
            user=call.ctx.user,
            key=call.ctx.key,
            call_id=call.ctx.call_id,
            expires_at=now + seconds,
            caused_by=caused_by,
        )
        return Wait(approval, home, now)

    async def _open(self, wait: Wait, site: CallSite, call: ToolCall) -> None:
        approval = wait.approval
        latest = [dict(message) for message in call.ctx.messages[-_MESSAGES_SHOWN:]]
        messages = await off_loop_if_heavy(latest, lambda: [self._as_text(message) for message in latest])
        changes = opening(wait, messages)
        webhooks = self._webhooks.jobs(wait.home, "approval.required", approval.id, approval)
        changes[-1].records += webhooks
        await commit_for(site.policy.person, self._store, *changes)
        self._queue.notice(webhooks)

    def _as_text(self, message: Message) -> Message:
        def shown(text: str) -> str:
            text = self._secrets.redact(text)
            return text if len(text) <= _CHARS_SHOWN else f"{text[:_CHARS_SHOWN]} [cut]"

        plain: dict[str, Any] = {"role": message["role"], "content": shown(text_of(message))}
        if "tool_call_id" in message:
            plain["tool_call_id"] = message["tool_call_id"]
        for call in message.get("tool_calls") or ():
            given = call.get("function") or {}
            function = {"name": given.get("name", ""), "arguments": shown(str(given.get("arguments", "")))}
            plain.setdefault("tool_calls", []).append({"id": call["id"], "type": "function", "function": function})
        return plain

    # Answers

    async def _answer_to(self, wait: Wait) -> Answer | None:
        # Running out of time is an answer like any other, so that it cannot race with a person's.
        if time.time() >= wait.approval.expires_at:
            seconds = round(wait.approval.expires_at - wait.asked_at, 3)
            await self._settle(
                wait, Answer(False, f"It timed out: nobody decided within {seconds:.10g} s.", None, seconds)
            )
        stored = await self._store.value(wait.home, answer_name(wait.approval.id))
        return msgspec.json.decode(stored, type=Answer) if stored else None

    async def _settle(self, wait: Wait, answer: Answer) -> bool:
        """False if it has an answer already. A run that was put down is woken in the same change."""
        approval = wait.approval
        seconds = _ANSWER_SECONDS if approval.response_id else self._settings.timeout + _SPARE_SECONDS
        change = Change(wait.home, even_when_full=not answer.approve).expect(answer_name(approval.id), None)
        change.delete(wait_name(approval.id), messages_name(approval.id))
        change.put(answer_name(approval.id), msgspec.json.encode(answer), expires=time.time() + seconds)
        if approval.response_id and answer.decided_by is not None:
            change.records.append(
                Job(home=wait.home, kind=RUN, subject=approval.response_id, party=approval.key).record()
            )
        if not await self._store.commit(change):
            return False
        self._queue.notice(change.records)
        if self._ledger:
            await self._ledger.keep_decision(approval, answer.approve, answer.decided_by, answer.reason)
        return True

    async def _is_heard(self, approval: Approval) -> bool:
        """Whether anything is left that would act on an answer."""
        if approval.response_id:
            return self.can_go_on is None or await self.can_go_on(approval.response_id)
        try:
            async with self._store.lease(wait_name(approval.id), wait=0, even_when_full=True):
                return False
        except TimeoutError:
            return True

    async def _find(self, approval_id: str) -> Wait:
        stored = await self._store.value(await self._home_of(approval_id), wait_name(approval_id))
        wait = _decode(stored) if stored else None
        if wait is None or wait.approval.expires_at <= time.time():
            problem = "It may have been decided or have expired, or its turn may have ended."
            raise NotFoundError(f"No approval {approval_id[:100]!r} is waiting. {problem}", param="id")
        return wait

    async def _home_of(self, approval_id: str) -> str:
        home = await self._store.value(wait_name(approval_id), HOME)
        return home.decode() if home else wait_name(approval_id)


def opening(wait: Wait, messages: list[Message]) -> list[Change]:
    """The changes that store an open wait. The last is of its home."""
    approval_id = wait.approval.id
    due = wait.approval.expires_at
    expires = due + _SPARE_SECONDS
    change = Change(wait.home)
    change.put(wait_name(approval_id), msgspec.json.encode(wait), due=due, expires=expires)
    change.put(messages_name(approval_id), msgspec.json.encode(messages), expires=expires)
    if wait.home == wait_name(approval_id):
        return [change]
    return [Change(wait_name(approval_id)).put(HOME, wait.home.encode(), expires=expires), change]


def wait_name(approval_id: str) -> str:
    return f"{KIND}:{approval_id[:100]}"


def messages_name(approval_id: str) -> str:
    return f"wait-messages:{approval_id[:100]}"


def answer_name(approval_id: str) -> str:
    return f"answer:{approval_id}"


def _decode(stored: bytes) -> Wait:
    return msgspec.json.decode(stored, type=Wait)
