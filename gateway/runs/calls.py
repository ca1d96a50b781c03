"""Running the calls of a step, and telling of each as it happens."""

import asyncio
import hashlib
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any

from gateway.common.patterns import matches
from gateway.common.tasks import uninterrupted
from gateway.core.calls import Call
from gateway.core.messages import Message
from gateway.errors import TurnTimeoutError
from gateway.events import ApprovalDecided, ApprovalRequired, Emit, Event, ToolCalled, ToolProgress, ToolReturned
from gateway.executor import Approval, CallReport, CallSite, Listing, ToolExecutor
from gateway.executor.caching import must_follow
from gateway.executor.calls import Answer, Resumable, Wait, WaitKind, wait_id
from gateway.executor.pages import PageSize
from gateway.formatters import OutputFormat
from gateway.runs.events import Started
from gateway.runs.log import Log
from gateway.runs.loop import RunCalls, Step
from gateway.toolspec import ToolError
from gateway.turn.builtins import keep_result
from gateway.turn.notes import Notes
from gateway.turn.toolset import Toolset
from gateway.turn.turn import Turn

_CHECK_FIRST = "Check before you repeat it, or tell the user."
_CHARS_PER_TOKEN = 3
_PROGRESS_CHARS = 1000


class CallRunner(CallSite):
    """The run, as the executor sees it."""

    def __init__(self, turn: Turn, log: Log, executor: ToolExecutor, notes: Notes, window: int) -> None:
        """A result may take a quarter of the model's `window`."""
        assert log.draft
        tokens = window // 4
        page_size = PageSize(min(executor.limits.result_chars, max(tokens * _CHARS_PER_TOKEN, 500)), tokens)
        self.toolset = Toolset(turn, executor, notes, page_size)
        super().__init__(self.toolset.policy, OutputFormat(turn.ask.options.format or "json"), page_size)
        self.prompts = executor.cache.prompts
        self.chain = turn.chain
        self.history = log.draft.entries
        self._turn = turn
        self._log = log
        self._executor = executor
        self._notes = notes
        self._news: deque[Event | Exception | None] = deque()
        """For the client. None: a worker has done all that it can."""
        self._has_news: asyncio.Event | None = None
        self._names: dict[str, str] = {}
        self.waits = executor.waits
        self.deferred: dict[str, Wait] = {}
        """The questions with which the turn is to end, by the ids of their calls."""
        self._unannounced: dict[str, ToolCalled] = {}
        """Calls that may end up as such a question. The client hears of one only once it has not."""

    @property
    def _step(self) -> Step:
        assert self._log.state.step
        return self._log.state.step

    async def run(self, action: RunCalls, messages: list[Message], emit: Emit) -> None:
        """However it ends, no call is left running. One that has no result afterwards waits for a person."""
        calls = [self.toolset.unwrapped(call) for call in action.calls]
        self.messages = messages
        self.open_step = self._log.step_entry
        for call_id, report in self._step.reports.items():
            if report.untrusted:
                self.untrusted[call_id] = report.untrusted
        self._names = {call.id: call.name for call in calls}
        if self._turn.ask.parallel_tool_calls is False:
            workers = [asyncio.create_task(self._work(calls))]
        else:
            workers = []
            for index, call in enumerate(calls):
                writers = [workers[each] for each in range(index) if self._must_follow(call, calls[each])]
                workers.append(asyncio.create_task(self._work([call], writers)))
        try:
            for call in action.too_many:
                await self._executor.refuse(self, self.toolset.unwrapped(call), action.reason)
            await self._pass_on_news(emit, len(workers))
        finally:
            await _stop(workers)
            self._names = {}

    async def _pass_on_news(self, emit: Emit, working: int) -> None:
        await asyncio.sleep(0)  # a cached result is there after this, and needs no timer
        while working or self._news:
            if not self._news:
                await self._wait_for_news()
            news = self._news.popleft()
            if isinstance(news, Exception):
                raise news
            if news is None:
                working -= 1
            else:
                await emit(news)

    async def _wait_for_news(self) -> None:
        self._has_news = asyncio.Event()
        try:
            async with asyncio.timeout(self.seconds_left()):
                await self._has_news.wait()
        except TimeoutError:
            raise TurnTimeoutError.after(self._executor.limits.turn_seconds) from None

    def _post(self, news: Event | Exception | None) -> None:
        self._news.append(news)
        if self._has_news:
            self._has_news.set()

    def title_of(self, name: str) -> str:
        return self._executor.title_of(self.policy, name)

    def is_write(self, name: str, arguments: Any) -> bool:
        listing = self._executor.tools_of(self.policy).get(name)
        return bool(listing and isinstance(arguments, dict) and listing.writes(arguments))

    def _must_follow(self, call: Call, earlier: Call) -> bool:
        """A step's reads see the writes that come before them in it."""
        tools = self._executor.tools_of(self.policy)
        reader = tools.get(call.name)
        writer = tools.get(earlier.name)
        if not (reader and writer) or call.arguments is None or earlier.arguments is None:
            return False
        arguments = reader.with_real_names(call.arguments)
        return must_follow(reader, writer, arguments, writer.with_real_names(earlier.arguments))

    async def _work(self, calls: list[Call], after: "Sequence[asyncio.Task[bool]]" = ()) -> bool:
        """Returns whether all of them have their results. They begin only if that is so of the workers `after`."""
        is_done = True
        try:
            if after:
                await asyncio.wait(after)
                is_done = all(worker.result() for worker in after)
            for call in calls:
                is_done = is_done and await self._make(call) is not None
        except Exception as error:
            self._post(error)
            return False
        self._post(None)
        return is_done

    async def _make(self, call: Call) -> CallReport | None:
        if call.id not in self._step.announced:
            self._announce(call)
        earlier_try = self._step.started.get(call.id)
        if earlier_try and not earlier_try.is_repeatable:
            return await self._executor.refuse(self, call, _CHECK_FIRST)
        return await self._executor.attempt(self, call)

    def _announce(self, call: Call) -> None:
        called = ToolCalled(call.id, call.name, call.text if call.arguments is None else call.arguments)
        if confirmed := self._step.reply.confirmed.get(call.id):
            called.confirmation_id = confirmed[0]
        elif self._may_be_deferred(call.name):
            self._unannounced[call.id] = called
            return
        self._tell(called)

    def _may_be_deferred(self, tool_name: str) -> bool:
        listing = self._executor.tools_of(self.policy).get(tool_name)
        return bool((listing and listing.confirm) or self.wants_confirmation(tool_name)) and not self.shows_waits()

    def _tell(self, event: Event) -> None:
        self._log.add(event)
        self._post(event)

    # What the executor asks of a site

    def own_tool(self, name: str) -> Listing | None:
        return self.toolset.own_tool(name)

    async def keep_whole(self, text: str) -> str | None:
        return await keep_result(self._notes, text)

    def awaiting_approval(self, approval: Approval) -> None:
        self.cleared(approval.call_id)
        self._tell(ApprovalRequired(approval))

    def decided(self, call_id: str, kind: WaitKind, answer: Answer) -> None:
        """Only those who follow a background run are told. A later try reads the earlier answers again."""
        latest = self._step.approvals.get(call_id)
        if call_id not in self._step.decided and (latest is None or latest.kind == kind):
            self._log.add(ApprovalDecided(call_id, answer.approve, answer.reason))

    def has_questions(self, asked: Call) -> bool:
        step = self._step
        return asked.id in step.approvals or asked.id in step.reply.confirmed or self.wants_confirmation(asked.name)

    def wants_confirmation(self, tool_name: str) -> bool:
        for hosted in self._turn.ask.hosted:
            if (
                hosted.unconfirmed is not None
                and matches(hosted.tools, tool_name)
                and tool_name not in hosted.unconfirmed
            ):
                return True
        return False

    def confirmation_of(self, call_id: str) -> Answer | None:
        confirmed = self._step.reply.confirmed.get(call_id)
        return confirmed[1] if confirmed else None

    def defer(self, wait: Wait) -> None:
        if self._step.reply.clients_calls:  # they end the turn, and the client may have begun to get them
            problem = "This call needs the user's confirmation, and did not run."
            raise ToolError(f"{problem} Make it again, on its own, once the other calls have their results.")
        self.deferred[wait.approval.call_id] = wait

    def cleared(self, call_id: str) -> None:
        if call_id in self._unannounced:
            self._tell(self._unannounced.pop(call_id))

    def shows_waits(self) -> bool:
        return self._log.run.is_background

    def seconds_left(self) -> float:
        return self._turn.deadline - monotonic()

    def resumable(self, call_id: str, kind: WaitKind = "approval") -> Resumable | None:
        log = self._log
        if not log.run.is_background:
            return None
        announced = self._step.questions.get((call_id, kind))
        subject = call_id if kind == "approval" else f"{call_id} {kind}"
        digest = hashlib.sha256(f"{log.run.id} {log.state.steps} {subject}".encode()).hexdigest()
        approval_id = announced.id if announced else wait_id(kind, digest[:24])
        return Resumable(log.run.id, log.writer.home, approval_id, announced)

    def was_cut_short(self, call_id: str) -> bool:
        return call_id in self._step.started

    def progress(self, call_id: str, text: str) -> None:
        if call_id in self._names and call_id not in self._step.reports:
            self._tell(ToolProgress(call_id, self._names[call_id], text[:_PROGRESS_CHARS]))

    async def before_asking(self) -> None:
        await self._commit_open_step()

    async def starting(self, call_id: str, *, is_repeatable: bool) -> None:
        await self._commit_open_step(Started(call_id, self._names[call_id], is_repeatable))

    async def _commit_open_step(self, started: Started | None = None) -> None:
        try:
            await self._log.commit_open_step(started)
        finally:
            self.open_step = self._log.step_entry

    async def before_side_effect(self, tool_name: str) -> None:
        await self._log.writer.start_side_effect(tool_name)

    async def finished(self, report: CallReport) -> None:
        self.cleared(report.call_id)
        self._tell(ToolReturned(report))


async def _stop(workers: "list[asyncio.Task[bool]]") -> None:
    running = [worker for worker in workers if not worker.done()]
    if running:
        for worker in running:
            worker.cancel()
        await uninterrupted(asyncio.wait(running))
