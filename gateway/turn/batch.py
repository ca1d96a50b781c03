"""Running the calls of a step, and telling of each as it happens."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from gateway.common.tasks import uninterrupted
from gateway.core.calls import Call
from gateway.core.messages import Message
from gateway.errors import TurnTimeoutError
from gateway.events import ApprovalDecided, ApprovalRequired, Emit, Event, ToolCalled, ToolProgress, ToolReturned
from gateway.executor import Approval, CallReport, CallSite, Listing, ToolExecutor
from gateway.executor.calls import ParkedError, Parking
from gateway.executor.pages import PageSize
from gateway.formatters import OutputFormat
from gateway.turn.builtins import keep_result
from gateway.turn.notes import Notes
from gateway.turn.progress import CallsSoFar, Log, Started
from gateway.turn.toolset import Toolset
from gateway.turn.turn import Turn

_CHECK_FIRST = "Check before you repeat it, or tell the user."
_CHARS_PER_TOKEN = 3
_PROGRESS_CHARS = 1000


class CallRunner(CallSite):
    """The turn, as the executor sees it."""

    def __init__(
        self,
        turn: Turn,
        executor: ToolExecutor,
        notes: Notes,
        window: int,
        before_side_effect: Callable[[str], Awaitable[None]],
        log: Log | None = None,
    ) -> None:
        """A result may take a quarter of the model's `window`."""
        tokens = window // 4
        page_size = PageSize(min(executor.limits.result_chars, max(tokens * _CHARS_PER_TOKEN, 500)), tokens)
        self.toolset = Toolset(turn, executor, notes, page_size)
        super().__init__(self.toolset.grant, OutputFormat(turn.ask.options.format or "json"), page_size)
        self.chain = turn.own_tape
        self.links = executor.attachments.links
        self.step = CallsSoFar()
        """The latest. A call that was interrupted has no report."""
        self.calls_left = turn.ask.max_tool_calls
        self._turn = turn
        self._executor = executor
        self._notes = notes
        self._before_side_effect = before_side_effect
        self._news: asyncio.Queue[Event | Exception | None] = asyncio.Queue()
        """None: a worker has done all that it can."""
        self._log = log
        self._names: dict[str, str] = {}
        self._store_step: Callable[[], Awaitable[None]] | None = None

    async def run(
        self, calls: list[Call], messages: list[Message], emit: Emit, store_step: Callable[[], Awaitable[None]]
    ) -> None:
        """However it ends, no call is left running. `store_step` puts the model's message on the tape.

        Raises `ParkedError` if calls remain that wait for a person.
        """
        self.step, self.messages = self._log.progress.step.copy() if self._log else CallsSoFar(), messages
        calls = [self.toolset.unwrapped(call) for call in calls]
        self._names = {call.id: call.name for call in calls}
        self.untrusted |= {name: report.untrusted for name, report in self.step.reports.items() if report.untrusted}
        limit, reason = self._allowance(len(calls))
        allowed, too_many = self._unanswered(calls[:limit]), self._unanswered(calls[limit:])
        groups = [allowed] if self._turn.ask.parallel_tool_calls is False else [[call] for call in allowed]
        workers = [asyncio.create_task(self._work(group)) for group in groups]
        self._store_step = store_step
        try:
            for call in too_many:
                await self._executor.refuse(self, call, reason)
            await self._pass_on_news(emit, len(workers))
        finally:
            try:
                await _stop(workers)
            finally:
                self._store_step = None
                self._log_late_news()
        if self._unanswered(calls):
            raise ParkedError

    def _allowance(self, wanted: int) -> tuple[int, str]:
        """How many of a step's calls may run, and what the others are told."""
        limit = self._executor.limits.calls_per_step
        reason = f"A step can make {limit} calls (limits.calls_per_step), so this one did not run."
        if self.calls_left is not None:
            if self.calls_left < limit:
                limit = self.calls_left
                reason = "The request allows no more calls (max_tool_calls), so this one did not run."
            self.calls_left -= min(wanted, limit)
        return limit, reason

    def _unanswered(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if call.id not in self.step.reports]

    async def _pass_on_news(self, emit: Emit, working: int) -> None:
        while working or not self._news.empty():
            news = await self._next()
            if isinstance(news, Exception):
                raise news
            if news is None:
                working -= 1
            else:
                await emit(news)

    def _log_late_news(self) -> None:
        """A tool that cannot be stopped reports after the turn has been."""
        while self._log and not self._news.empty():
            if (news := self._news.get_nowait()) is not None and not isinstance(news, Exception):
                self._log.add(news)

    async def _next(self) -> Event | Exception | None:
        if self._news.empty():
            await asyncio.sleep(0)  # a cached result is there after this, and needs no timer
        if not self._news.empty():
            return self._news.get_nowait()
        try:
            async with asyncio.timeout(self._turn.deadline - monotonic()):
                return await self._news.get()
        except TimeoutError:
            return TurnTimeoutError.after(self._executor.limits.turn_seconds)

    async def _work(self, calls: list[Call]) -> None:
        try:
            with suppress(ParkedError):
                for call in calls:
                    await self._make(call)
            self._news.put_nowait(None)
        except Exception as error:
            self._news.put_nowait(error)

    async def _make(self, call: Call) -> None:
        if call.id not in self.step.announced:
            self.step.announced.add(call.id)
            arguments = call.text if call.arguments is None else call.arguments
            self._news.put_nowait(ToolCalled(call.id, call.name, arguments))
        earlier_try = self.step.started.get(call.id)
        if earlier_try and not earlier_try.is_repeatable:
            await self._executor.refuse(self, call, _CHECK_FIRST)
        else:
            await self._executor.execute(self, call)

    def own_tool(self, name: str) -> Listing | None:
        return self.toolset.own_tool(name)

    async def keep_whole(self, text: str) -> str | None:
        return await keep_result(self._notes, text)

    def awaiting_approval(self, approval: Approval) -> None:
        self.step.approvals[approval.call_id] = approval
        self._news.put_nowait(ApprovalRequired(approval))

    def decided(self, call_id: str, approve: bool, reason: str | None) -> None:
        if self._log and call_id not in self.step.decided:
            self._news.put_nowait(ApprovalDecided(call_id, approve, reason))
        self.step.decided.add(call_id)

    def seconds_left(self) -> float:
        return self._turn.deadline - monotonic()

    def parking(self, call_id: str) -> Parking | None:
        """Each try at a call must ask under the same id, to find the decision."""
        if not (self._log and self._turn.session):
            return None
        same = f"{self._log.response_id} {self._log.progress.checkpoint.place.entry_id} {call_id}"
        approval_id = f"apr_{hashlib.sha256(same.encode()).hexdigest()[:24]}"
        return Parking(
            self._log.response_id, self._turn.session.record.uid, approval_id, self.step.approvals.get(call_id)
        )

    def was_cut_short(self, call_id: str) -> bool:
        return call_id in self.step.started

    def progress(self, call_id: str, text: str) -> None:
        if call_id in self._names and call_id not in self.step.reports:
            text = self._executor.secrets.redact(text)[:_PROGRESS_CHARS]
            self._news.put_nowait(ToolProgress(call_id, self._names[call_id], text))

    async def starting(self, call_id: str, *, is_repeatable: bool) -> None:
        started = Started(call_id, self._names[call_id], is_repeatable)
        if self._store_step:
            await self._store_step()
        if self._log:
            is_known = self._log.progress.step.started.get(call_id) == started
            await self._log.write(*([] if is_known else [started]))
        self.step.started[call_id] = started

    async def before_side_effect(self, tool_name: str) -> None:
        await self._before_side_effect(tool_name)

    async def finished(self, report: CallReport) -> None:
        self.step.reports[report.call_id] = report
        self._news.put_nowait(ToolReturned(report))


async def _stop(workers: "list[asyncio.Task[None]]") -> None:
    if running := [worker for worker in workers if not worker.done()]:
        for worker in running:
            worker.cancel()
        await uninterrupted(asyncio.wait(running))
