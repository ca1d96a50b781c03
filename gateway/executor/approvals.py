"""Calls that wait for a person. They wait in the store, so that any replica can list and decide them."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any, Protocol

import msgspec

from gateway.common.heavy import off_loop_if_heavy
from gateway.common.redaction import Secrets
from gateway.common.tasks import uninterrupted
from gateway.config import DEFAULT_KEY, ApprovalSettings
from gateway.core.messages import Message, text_of
from gateway.errors import ConflictError, NotFoundError, UnavailableError
from gateway.executor.calls import Approval, Parking, ToolCall
from gateway.jobs import Webhooks
from gateway.store import Store
from gateway.session.records import Untrusted
from gateway.telemetry import DecisionActivity, Observer
from gateway.toolspec import ToolError

_GROUP = "approvals"
_POLL_SECONDS = 0.2
_MESSAGES_SHOWN = 20
_CHARS_SHOWN = 4000
_THIS_PROCESS = secrets.token_hex(8)


class Decision(msgspec.Struct, forbid_unknown_fields=True):
    approve: bool
    """True lets the call run. False gives the model an error result."""
    reason: str | None = None
    """Why. It goes into the audit trail, and the model is told the reason for a refusal."""


class Verdict(msgspec.Struct):
    """A decision, as it is stored."""

    approve: bool
    reason: str | None = None
    decided_by: str | None = None
    """The name of the approver's key. None where time ran out."""
    decided_at: float = msgspec.field(default_factory=time.time)
    arguments: dict[str, Any] | None = None
    """As the approver saw them. Only for a parked call, whose hooks run again and may give others."""

    def enforce(self) -> None:
        if not self.approve:
            raise ToolError(f"The call was not approved, and did not run. {self.reason or ''}".strip())


class ParkedRuns(Protocol):
    """The background runs, which wait for a decision with no task of their own."""

    async def can_go_on(self, response_id: str) -> bool: ...

    def waking(self, response_id: str, key: str) -> AbstractAsyncContextManager[None]:
        """The run goes on after this block."""


class _Circumstances(msgspec.Struct):
    """Kept apart from the approval, so that listing thousands reads none of this."""

    messages: list[Message] = []
    process: str | None = None
    """Set where a task waits, and holds the approval's lease for as long as it lives."""
    session_uid: str | None = None
    """Set for a parked call. Its approval and its verdict go with this session."""


class Approvals:
    def __init__(
        self,
        store: Store,
        settings: ApprovalSettings,
        secrets: Secrets,
        observers: Sequence[Observer],
        webhooks: Webhooks,
    ) -> None:
        self.parked: ParkedRuns | None = None
        self._observers = observers
        self._store = store
        self._settings = settings
        self._secrets = secrets
        self._webhooks = webhooks

    # For the approver

    async def pending(self) -> list[Approval]:
        return await pending_in(self._store)

    async def get(self, approval_id: str) -> Approval:
        if (note := await self._store.get_note(_request(approval_id))) is None:
            problem = "It may have been decided or have expired, or its turn may have ended."
            raise NotFoundError(f"No approval {approval_id[:100]!r} is waiting. {problem}", param="id")
        return msgspec.json.decode(note, type=Approval)

    async def conversation(self, approval_id: str) -> list[Message]:
        """The latest messages before the call, as text."""
        return (await self._circumstances(approval_id)).messages

    async def decide(
        self, approval_id: str, approve: bool, reason: str | None = None, *, by: str = DEFAULT_KEY
    ) -> None:
        """`by` names who decided, for the audit trail."""
        approval = await self.get(approval_id)
        circumstances = await self._circumstances(approval_id)
        if not await self._can_run(approval, circumstances):
            await self.withdraw(approval_id)
            problem = "This call can no longer run: its turn has ended. Nothing was decided."
            raise NotFoundError(problem, param="id", code="turn_ended")
        run = approval.response_id
        verdict = Verdict(approve, reason, by, arguments=approval.arguments if run and approve else None)
        async with self.parked.waking(run, approval.key) if self.parked and run else nullcontext():
            is_first = await self._settle(approval, verdict, circumstances.session_uid)
        if not is_first:
            raise ConflictError("This approval has already been decided.", param="id")
        with suppress(UnavailableError):
            await self.withdraw(approval_id)

    # For the call

    async def require(
        self,
        call: ToolCall,
        announce: Callable[[Approval], None],
        caused_by: Untrusted | None,
        seconds_left: float,
    ) -> Verdict:
        """Wait until the call is approved or refused, or its time is up."""
        seconds = min(self._settings.timeout, seconds_left)
        approval = self._new(f"apr_{secrets.token_hex(12)}", call, caused_by, seconds)
        async with self._store.lease(_request(approval.id)):
            try:
                await self._publish(approval, call, process=_THIS_PROCESS if self._store.shares_leases else None)
                announce(approval)
                while (verdict := await self._try_verdict(approval, seconds)) is None:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                return verdict
            finally:
                with suppress(UnavailableError):
                    await uninterrupted(self.withdraw(approval.id))

    async def consult(
        self, call: ToolCall, announce: Callable[[Approval], None], caused_by: Untrusted | None, parking: Parking
    ) -> Verdict | None:
        """`require`, for a call that cannot wait here. None: it is undecided, and its run is woken when it is."""
        seconds, approval = self._settings.timeout, parking.announced
        if approval is None:
            approval = self._new(parking.approval_id, call, caused_by, seconds)
            approval.response_id = parking.response_id
        verdict = await self._verdict(approval, seconds, parking.session_uid)
        if verdict:
            await self.withdraw(approval.id)
        elif parking.announced is None:
            await self._publish(approval, call, session_uid=parking.session_uid)
            announce(approval)
        return verdict

    async def is_open(self, approval: Approval) -> bool:
        """Nobody has decided, and there is still time to."""
        return time.time() < approval.expires_at and not await self._store.get_note(_decision(approval.id))

    async def withdraw(self, approval_id: str) -> None:
        await asyncio.gather(
            self._store.delete_from_group(_request(approval_id), _GROUP),
            self._store.delete_note(_circumstances(approval_id)),
        )

    async def forget(self, session_uid: str) -> None:
        """Withdraw the parked calls of a session that has been deleted. No task is left that would."""
        for name in await self._store.notes(_parked_in(session_uid)):
            await self.withdraw(name.removeprefix(_circumstances("")))

    def _new(self, approval_id: str, call: ToolCall, caused_by: Untrusted | None, seconds: float) -> Approval:
        return Approval(
            id=approval_id,
            tool_name=call.name,
            arguments=self._secrets.redact_data(call.arguments),
            session_id=call.ctx.session_id,
            user=call.ctx.user,
            key=call.ctx.key,
            call_id=call.ctx.call_id,
            expires_at=time.time() + seconds,
            caused_by=caused_by,
        )

    async def _publish(
        self, approval: Approval, call: ToolCall, *, process: str | None = None, session_uid: str | None = None
    ) -> None:
        latest = [dict(message) for message in call.ctx.messages[-_MESSAGES_SHOWN:]]
        messages = await off_loop_if_heavy(latest, lambda: [self._as_text(message) for message in latest])
        seconds = max(approval.expires_at - time.time(), 0.001)
        put, encode = self._store.put_note, msgspec.json.encode
        group = _parked_in(session_uid) if session_uid else None
        await put(
            _circumstances(approval.id), encode(_Circumstances(messages, process, session_uid)), seconds, group=group
        )
        await put(_request(approval.id), encode(approval), seconds, group=_GROUP)
        await self._webhooks.send("approval.required", approval.id, approval)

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

    # Verdicts

    async def _try_verdict(self, approval: Approval, seconds: float) -> Verdict | None:
        try:
            return await self._verdict(approval, seconds)
        except UnavailableError:
            if time.time() >= approval.expires_at:
                raise
            return None

    async def _verdict(self, approval: Approval, seconds: float, session_uid: str | None = None) -> Verdict | None:
        # Running out of time is a decision like any other, so that it cannot race with a person's.
        if time.time() >= approval.expires_at:
            reason = f"It timed out: nobody decided within {seconds:.10g} s."
            await self._settle(approval, Verdict(False, reason), session_uid)
        note = await self._store.get_note(_decision(approval.id))
        return msgspec.json.decode(note, type=Verdict) if note else None

    async def _settle(self, approval: Approval, verdict: Verdict, session_uid: str | None) -> bool:
        """A parked run may be long in coming back for its verdict."""
        seconds = self._settings.timeout + (30 * 86400 if approval.response_id else 60)
        note = msgspec.json.encode(verdict)
        if not await self._store.put_note(_decision(approval.id), note, seconds, group=session_uid, only_new=True):
            return False
        await DecisionActivity(
            self._observers,
            key=approval.key,
            user=approval.user,
            session_id=approval.session_id,
            tool=approval.tool_name,
            call_id=approval.call_id,
            arguments=approval.arguments,
            approved=verdict.approve,
            approver=verdict.decided_by,
            reason=verdict.reason,
        ).report()
        return True

    async def _can_run(self, approval: Approval, circumstances: _Circumstances) -> bool:
        """A task that was killed cannot withdraw its approval, but it does lose its lease."""
        if approval.response_id:
            return not self.parked or await self.parked.can_go_on(approval.response_id)
        if circumstances.process in (None, _THIS_PROCESS):
            return True
        try:
            async with self._store.lease(_request(approval.id), wait=0):
                return False
        except TimeoutError:
            return True

    async def _circumstances(self, approval_id: str) -> _Circumstances:
        note = await self._store.get_note(_circumstances(approval_id))
        return msgspec.json.decode(note or b"{}", type=_Circumstances)


async def pending_in(store: Store) -> list[Approval]:
    """Oldest first."""
    waiting = [msgspec.json.decode(note, type=Approval) for note in (await store.notes(_GROUP)).values()]
    return sorted(waiting, key=lambda approval: approval.expires_at)


def _request(approval_id: str) -> str:
    return f"approval:1:{approval_id}"


def _circumstances(approval_id: str) -> str:
    return f"circumstances:1:{approval_id}"


def _parked_in(session_uid: str) -> str:
    return f"parked:1:{session_uid}"


def _decision(approval_id: str) -> str:
    return f"decision:1:{approval_id}"
