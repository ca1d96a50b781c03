"""Calls that wait for a person. They wait in the store, so that any replica can list and answer them.

A wait lies in the home of its run, or else is its own home. Either way the owner `wait:ID` leads to it.

| record in the home | holds |
|---|---|
| `wait:ID` | The `Wait`, while it is open. An approver's is due when its time is up, which lists them in order. |
| `wait-messages:ID` | The conversation that led to it. It is apart, so that listing thousands reads none of this. |
| `answer:ID` | The `Answer`. It can be written only once. |
"""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, get_args

import msgspec

from gateway.common.heavy import off_loop_if_heavy
from gateway.common.redaction import Secrets
from gateway.common.tasks import uninterrupted
from gateway.config import DEFAULT_KEY, ApprovalSettings
from gateway.core.calls import Call
from gateway.core.messages import Message, text_of
from gateway.errors import BadRequestError, ConfigError, ConflictError, NotFoundError, UnavailableError
from gateway.executor.arguments import Schema
from gateway.executor.calls import Answer, Approval, CallSite, Decision, Question, ToolCall, Wait, WaitKind, wait_id
from gateway.identity import Policy, Principal
from gateway.jobs import Job, Queue, Webhooks
from gateway.jobs.queue import RUN
from gateway.records import Recorder
from gateway.records.activities import request_id
from gateway.store import Change, Store
from gateway.store.users import account_of, commit_for
from gateway.toolspec import ToolError

KIND = "wait"
HOME = "home"

_KINDS = get_args(WaitKind)
_POLL_SECONDS = 0.2
_MESSAGES_SHOWN = 20
_CHARS_SHOWN = 4000
_MOST_LISTED = 1_000_000
_ANSWER_SECONDS = 30 * 86400  # a run that was put down may be long in coming back for its answer
_SPARE_SECONDS = 60


class Taken(NamedTuple):
    call: Call
    answer: Answer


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

    # For whoever answers

    async def pending(self) -> list[Approval]:
        """Those that wait for an approver, oldest first."""
        records = await self._store.due(KIND, math.inf, _MOST_LISTED)
        now = self._store.clock.now()
        return [_decode(record.value).approval for record in records if record.due and record.due > now]

    async def get(self, approval_id: str) -> Approval:
        return (await self.find(approval_id)).approval

    async def conversation(self, approval_id: str) -> list[Message]:
        """The latest messages before the call, as text."""
        stored = await self._store.value(await self._home_of(approval_id), messages_name(approval_id))
        return msgspec.json.decode(stored or b"[]", type=list[Message])

    async def decide(
        self,
        approval_id: str,
        approve: bool,
        reason: str | None = None,
        *,
        by: str = DEFAULT_KEY,
        with_key: str | None = None,
        content: dict[str, Any] | None = None,
    ) -> None:
        """`by` names who decided, for the audit trail: a key, or a person, whose key is then `with_key`."""
        wait = await self.find(approval_id)
        if wait.asked:
            problem = "This question has ended its turn, so answer it in the conversation's next request."
            raise ConflictError(problem, param="id", code="answer_in_conversation")
        if not await self._is_heard(wait.approval):
            await self.withdraw(wait.home, approval_id)
            problem = "This call can no longer run: its turn has ended. Nothing was decided."
            raise NotFoundError(problem, param="id", code="turn_ended")
        answer = Answer(approve, reason, by, self._store.clock.now() - wait.asked_at, decided_with=with_key)
        if approve:
            answer.content = await _checked(content, wait.approval)
        if approve and wait.approval.response_id:
            answer.arguments = _to_run_with(wait)
        if not await self._settle(wait, answer):
            raise ConflictError("This approval has already been decided.", param="id")

    # For a turn that ends with a question, and for the next

    @property
    def yes_words(self) -> list[str]:
        return self._settings.yes_words

    async def leave(self, wait: Wait, approval_id: str, home: str | None, policy: Policy) -> None:
        """Store a question that was deferred. Its time runs from now. With no `home`, it is its own."""
        wait.home = home or wait_name(approval_id)
        wait.asked_at = self._store.clock.now()
        wait.approval.id = approval_id
        wait.approval.expires_at = wait.asked_at + self._settings.timeout
        await commit_for(policy.person, self._store, *opening(wait, []))

    async def take(self, approval_id: str, decision: Decision, policy: Policy) -> Taken | None:
        """Answer it, and get its call. None if it is not open, or is not this caller's in this session."""
        try:
            wait = await self.find(approval_id)
        except NotFoundError:
            return None
        session_id = policy.session.session_id if policy.session else None
        if not wait.asked or wait.caller != policy.owner or wait.approval.session_id != session_id:
            return None
        answer = _of_the_caller(decision, policy)
        answer.waited = self._store.clock.now() - wait.asked_at
        if not await self._settle(wait, answer):
            return None
        answer.arguments = _to_run_with(wait)
        answer.caused_by = wait.approval.caused_by
        return Taken(wait.asked, answer)

    # For the call

    async def ask(
        self, site: CallSite, call: ToolCall, question: Question, announce: Callable[[Approval], None]
    ) -> Answer | None:
        """Put a question about the call to a person. None: the call is made again once there is an answer.

        A user is asked on the site's direct line; else by a stored wait, if they can see one; else by the turn's end.
        """
        wait = self._new(site, call, question)
        if question.kind != "approval":
            if site.ask_user:
                return await self._ask_directly(site, site.ask_user, wait)
            if not site.shows_waits():
                if question.asked is None:
                    raise ToolError(f"{call.name} has a question for the user, which this client cannot put to them.")
                wait.asked = question.asked
                site.defer(wait)
                return None
        resumable = site.resumable(call.ctx.call_id, question.kind)
        if resumable is None:
            return await self._ask_in_place(site, call, wait, announce)
        wait.home = resumable.home
        wait.approval.id = resumable.approval_id
        wait.approval.response_id = resumable.response_id
        if resumable.announced:
            wait.approval = resumable.announced
            wait.asked_at = resumable.announced.expires_at - self._settings.timeout
        answer = await self._answer_to(wait)
        if answer is None and not resumable.announced:
            await site.before_asking()
            await self._open(wait, site, call)
            announce(wait.approval)
        return answer

    async def is_open(self, home: str, approval: Approval) -> bool:
        """Nobody has decided, and there is still time to."""
        if self._store.clock.now() >= approval.expires_at:
            return False
        return not await self._store.value(home, answer_name(approval.id))

    async def withdraw(self, home: str, approval_id: str) -> None:
        closing = Change(home).delete(wait_name(approval_id), messages_name(approval_id))
        await self._store.commit(closing, Change(wait_name(approval_id)).delete(HOME))

    async def withdraw_all(self, site: CallSite, call_id: str) -> None:
        """Whatever the earlier tries at this call have asked."""
        for kind in _KINDS:
            resumable = site.resumable(call_id, kind)
            if resumable and resumable.announced:
                await self.withdraw(resumable.home, resumable.approval_id)

    async def _ask_directly(
        self, site: CallSite, ask_user: Callable[[Approval], Awaitable[Decision]], wait: Wait
    ) -> Answer:
        _end_within(wait, site.seconds_left())
        try:
            with site.waiting_for_a_person():
                decision = await asyncio.wait_for(ask_user(wait.approval), wait.approval.expires_at - wait.asked_at)
        except TimeoutError:
            answer = _timed_out(wait)
        else:
            answer = _of_the_caller(decision, site.policy)
            answer.waited = self._store.clock.now() - wait.asked_at
        await self._record(wait, answer)
        return answer

    async def _ask_in_place(
        self, site: CallSite, call: ToolCall, wait: Wait, announce: Callable[[Approval], None]
    ) -> Answer:
        """A task that is killed cannot withdraw its question, but it does lose the lease."""
        approval_id = wait.approval.id
        _end_within(wait, site.seconds_left())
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
                if self._store.clock.now() >= wait.approval.expires_at:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    def _new(self, site: CallSite, call: ToolCall, question: Question) -> Wait:
        """It is its own home, and has all the time that the settings give."""
        now = self._store.clock.now()
        approval = Approval(
            id=wait_id(question.kind, secrets.token_hex(12)),
            kind=question.kind,
            tool_name=call.name,
            arguments=self._secrets.redact_data(call.arguments),
            session_id=call.ctx.session_id,
            user=call.ctx.user,
            key=call.ctx.key,
            call_id=call.ctx.call_id,
            expires_at=now + self._settings.timeout,
            caused_by=question.caused_by,
            message=question.message and self._secrets.redact(question.message),
            requested_schema=question.requested_schema,
            url=question.url,
            server=question.server,
            label=question.label,
        )
        wait = Wait(approval, wait_name(approval.id), now, site.policy.owner, request_id=request_id.get())
        if question.shown is not None:
            wait.arguments = approval.arguments
            approval.arguments = self._secrets.redact_data(question.shown)
        return wait

    async def _open(self, wait: Wait, site: CallSite, call: ToolCall) -> None:
        approval = wait.approval
        latest = []
        if approval.kind == "approval":  # a user has the conversation, less the steps that are hidden from them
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
        if self._store.clock.now() >= wait.approval.expires_at:
            await self._settle(wait, _timed_out(wait))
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
            party = account_of(approval.key, approval.user)
            change.records.append(Job(home=wait.home, kind=RUN, subject=approval.response_id, party=party).record())
        if not await self._store.commit(change):
            return False
        self._queue.notice(change.records)
        await self._record(wait, answer)
        return True

    async def _record(self, wait: Wait, answer: Answer) -> None:
        approval = wait.approval
        if self._ledger and approval.kind in ("approval", "confirmation"):
            await self._ledger.keep_decision(
                approval,
                answer.approve,
                answer.decided_by,
                answer.reason,
                answer.decided_with,
                "decision" if approval.kind == "approval" else "confirmation",
                wait.request_id,
            )

    async def _is_heard(self, approval: Approval) -> bool:
        """Whether anything is left that would act on an answer."""
        if approval.response_id:
            return self.can_go_on is None or await self.can_go_on(approval.response_id)
        try:
            async with self._store.lease(wait_name(approval.id), wait=0, even_when_full=True):
                return False
        except TimeoutError:
            return True

    async def find(self, approval_id: str) -> Wait:
        stored = await self._store.value(await self._home_of(approval_id), wait_name(approval_id))
        wait = _decode(stored) if stored else None
        if wait is None or wait.approval.expires_at <= self._store.clock.now():
            problem = "It may have been decided or have expired, or its turn may have ended."
            raise NotFoundError(f"No approval {approval_id[:100]!r} is waiting. {problem}", param="id")
        return wait

    async def _home_of(self, approval_id: str) -> str:
        home = await self._store.value(wait_name(approval_id), HOME)
        return home.decode() if home else wait_name(approval_id)


def is_the_callers(wait: Wait, principal: Principal) -> bool:
    """Whether it asks a user whom this principal is, or acts for."""
    approval = wait.approval
    if approval.kind == "approval" or approval.key != principal.key.name:
        return False
    if principal.session:
        return wait.caller == principal.session.record.uid
    return principal.user in (None, approval.user)


def _of_the_caller(decision: Decision, policy: Policy) -> Answer:
    key = policy.principal.key.name
    answer = Answer(decision.approve, decision.reason, policy.user or key, content=decision.content)
    if policy.user:
        answer.decided_with = key
    return answer


def _timed_out(wait: Wait) -> Answer:
    seconds = round(wait.approval.expires_at - wait.asked_at, 3)
    return Answer(False, f"It timed out: nobody decided within {seconds:.10g} s.", None, seconds)


def _end_within(wait: Wait, seconds: float) -> None:
    wait.approval.expires_at = min(wait.approval.expires_at, wait.asked_at + seconds)


def _to_run_with(wait: Wait) -> dict[str, Any]:
    return wait.approval.arguments if wait.arguments is None else wait.arguments


async def _checked(content: dict[str, Any] | None, approval: Approval) -> dict[str, Any] | None:
    """A mistake leaves the question open."""
    if approval.requested_schema is None:
        if content is not None:
            raise BadRequestError("This question takes no content.", param="content")
        return None
    content = content or {}
    try:
        schema = Schema("the answer", approval.requested_schema)
        return schema.check(content) if schema.is_quick(content) else await schema.check_apart(content)
    except (ToolError, ConfigError) as error:
        raise BadRequestError(str(error), param="content", code="invalid_value") from None


def opening(wait: Wait, messages: list[Message]) -> list[Change]:
    """The changes that store an open wait. The last is of its home."""
    approval_id = wait.approval.id
    due = wait.approval.expires_at if wait.approval.kind == "approval" else None
    expires = wait.approval.expires_at + _SPARE_SECONDS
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
