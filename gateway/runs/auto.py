"""Auto mode: doing what the loop says, and adding what comes of it to the log."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from gateway.config import AgentSettings
from gateway.core.ask import Ask
from gateway.core.calls import Call
from gateway.core.messages import Message, gist, without_extras, without_system_prompt
from gateway.core.tokens import Usage, add_usage
from gateway.dialects import tuning
from gateway.dialects.growing import GrowingCalls
from gateway.errors import BadRequestError
from gateway.events import Emit, Event, Finished, Output, Report, StopReason
from gateway.executor.links import Links
from gateway.identity import Bill
from gateway.prefetch import Prefetcher
from gateway.runs import confirmations, history, steps
from gateway.runs.calls import CallRunner
from gateway.runs.early import EarlyCalls
from gateway.runs.events import Paused, Replied, Stepped
from gateway.runs.log import Log
from gateway.runs.loop import AskModel, EndStep, Finish, Pause, Rules, RunCalls, Step, next_action
from gateway.session import Entry
from gateway.turn import Turn, confirmation, files
from gateway.turn.citations import cite
from gateway.turn.conversation import Conversation
from gateway.turn.step import Answered, UpstreamModel
from gateway.turn.step_lines import line_for
from gateway.turn.toolset import Offer
from gateway.turn.visible import VisibleReply

_NOT_IN_NAMES = re.compile("[^A-Za-z0-9_-]")
_MESSAGES_TAKEN_UP = 50  # for `ctx.messages`
_DEFAULT_STEPS = AgentSettings().max_steps


class AutoMode:
    def __init__(
        self,
        turn: Turn,
        log: Log,
        conversation: Conversation,
        model: UpstreamModel,
        runner: CallRunner,
        bill: Bill,
        links: Links | None,
        prefetcher: Prefetcher,
    ) -> None:
        self.last_entries: list[Entry] = []
        """What the draft lacks once there is an answer. They are stored with the run's end."""
        self._turn = turn
        self._log = log
        self._state = log.state
        self._conversation = conversation
        self._model = model
        self._runner = runner
        self._toolset = runner.toolset
        self._bill = bill
        self._links = links
        self._prefetcher = prefetcher
        self._wants_json = _wants_json(turn)
        self._usage_before = log.state.usage
        self._is_resumed = conversation.resumed and not log.state.steps
        self._asked = log.state.steps
        self._messages: list[Message] | None = None
        """What the model was sent for the open step."""
        self._visible = VisibleReply()
        self._visible.add(log.state.said)

    async def run(self, emit: Emit, calls_per_step: int) -> Finished | None:
        """Emits every event but the last, which it returns. None: the run waits for a person, and is to be put down."""
        turn = self._turn
        toolset = self._toolset
        may_call = toolset.choice != "none"
        rules = Rules(_max_steps(turn), calls_per_step, turn.ask.max_tool_calls, toolset.client_has_tools, may_call)
        if not self._state.steps and confirmations.may_be_answered(turn, self._conversation.draft.entries):
            await self._take_answer()
        if may_call and not self._state.steps:
            self._prefetcher.turn_began(self._runner)
        while True:
            action = next_action(self._state, rules)
            match action:
                case AskModel():
                    await self._ask(action.last, emit)
                case RunCalls():
                    await self._run_calls(action, emit)
                case EndStep():
                    await self._end_step()
                case Pause() if self._runner.deferred:
                    return await self._ask_the_user(emit)
                case Pause():
                    await self._log.commit_open_step()
                    return None
                case Finish():
                    return await self._finish(action)

    def report(self, stop_reason: StopReason | None = None) -> Report:
        """Of the turn so far."""
        reports = self._state.reports
        return Report(self._turn.session_id, self._asked, stop_reason, reports, files.made_by(reports))

    @property
    def _step(self) -> Step:
        assert self._state.step
        return self._state.step

    # Asking the model

    async def _ask(self, last: StopReason | None, emit: Emit) -> None:
        self._asked += 1
        offer = self._toolset.offer()
        if last == "max_steps" and self._asked == 1 and not offer.tools:
            last = "answered"
        if last:
            answered = await self._ask_for_an_answer(offer, last, emit)
            calls = []
        else:
            # A call is forced only at the first step. Forced at every step, the model could never answer.
            answered = await self._ask_once(offer, self._toolset.choice if self._is_only_step else None, emit)
            calls = _calls_of(answered)
        if answered.held:
            await self._release_held(answered, calls, emit)
        if self._turn.agent and self._asked == 1:
            self._runner.prompts.note(self._turn.name, self._turn.conversation_key(), offer.tools, answered.messages)
        self._messages = without_system_prompt(answered.messages)
        self._log.model = self._model.name
        self._log.add(self._replied(answered, calls, last))

    @property
    def _is_only_step(self) -> bool:
        return self._asked == 1 and not self._is_resumed

    async def _ask_for_an_answer(self, offer: Offer, why: StopReason, emit: Emit) -> Answered:
        """The tools stay in the prompt, for its cache. Some models call one even so, and are asked without them."""
        answered = await self._try(offer, "none", emit)
        if answered:
            has_answered = why == "answered" and answered.reply.text.strip()
            if has_answered or not (offer.tools and _calls_of(answered)):
                return answered
        return await self._ask_once(Offer([], 0), None, emit)

    async def _ask_once(self, offer: Offer, choice: Any, emit: Emit) -> Answered:
        answered = await self._try(offer, choice, emit)
        assert answered, "only a step whose choice is `none` can come to nothing"
        return answered

    async def _try(self, offer: Offer, choice: Any, emit: Emit) -> Answered | None:
        async def tell(event: Event) -> None:
            self._note(event)
            await emit(event)

        self._visible.next_step()
        is_live = self._turn.ask.stream and not self._wants_json
        if not self._turn.ask.stream or choice == "none" or not offer.tools:
            return await self._model.take_step(offer, choice, tell, live=is_live)
        growing = None
        # A background run would have to store each piece, and take them back after a crash.
        if is_live and self._toolset.client_has_tools and not self._log.run.is_background:
            growing = self._growing_calls
        with EarlyCalls(self._prefetcher, self._runner, self._turn.ask, self._state) as early:
            return await self._model.take_step(
                offer, choice, tell, live=is_live, growing=growing, watch=early.reply_grew
            )

    def _growing_calls(self) -> GrowingCalls:
        """They have our ids, since it is too soon to know whether the step will have parts that the client lacks."""
        return GrowingCalls(self._toolset.is_the_clients, partial(history.alias, self._turn.id))

    async def _release_held(self, answered: Answered, calls: list[Call], emit: Emit) -> None:
        deltas = answered.held
        if calls and self._wants_json:  # prose before a call would break the client's parser
            deltas = [{name: value for name, value in delta.items() if "reasoning" in name} for delta in deltas]
        output = Output([delta for delta in deltas if delta])
        if output.deltas:
            self._note(output)
            await emit(output)

    def _note(self, event: Event) -> None:
        if isinstance(event, Output):
            self._visible.add(event.deltas)
        self._log.model = self._model.name
        self._log.add(event)

    def _replied(self, answered: Answered, calls: list[Call], last: StopReason | None) -> Replied:
        reply = answered.reply
        theirs = [call.id for call in calls if self._toolset.is_the_clients(call.name)]
        legal = [call if call.id in theirs else _with_legal_name(call) for call in calls]
        usage: Usage = {}
        add_usage(usage, self._usage_before)
        add_usage(usage, self._bill.usage)
        replied = Replied(message=reply.message(legal), calls=calls, clients_calls=theirs, upstream=answered.upstream)
        replied.usage = usage
        replied.last_usage = answered.usage
        if theirs or not calls:
            replied.extras = reply.public_extras(text_before=self._visible.length - len(reply.text))
            replied.cut_short = reply.cut_short
            replied.stop_reason = last
            replied.ignored = tuning.as_named_in(self._turn.ask, reply.ignored)
            replied.stop_sequence = reply.stop_sequence
        return replied

    # Running its calls

    async def _run_calls(self, action: RunCalls, emit: Emit) -> None:
        if self._messages is None:
            self._messages = await self._take_up_step()
        if self._turn.agent and self._turn.agent.show_steps:
            emit = partial(self._emit_with_line, emit)
        await self._runner.run(action, self._messages, emit)
        if any(call.id not in self._step.reports for call in action.calls):
            self._log.add(Paused(is_waiting=True))

    async def _emit_with_line(self, emit: Emit, event: Event) -> None:
        await emit(event)
        line = line_for(event, self._runner.title_of, follows_thought=self._visible.is_mid_thought)
        if line:
            self._note(line)
            await emit(line)

    async def _take_up_step(self) -> list[Message]:
        """Returns the latest messages before a step that was confirmed, or opened before the run was put down."""
        await self._bill.check()
        self._toolset.offer()  # this settles which tools are the turn's own, such as `call_tool`
        earlier = self._conversation.draft.entries[-_MESSAGES_TAKEN_UP - 1 :]
        entries = [each for each in earlier if each is not self._log.step_entry]
        if self._turn.session:
            entries = [await self._turn.session.reader.whole(each) for each in entries]
        return [entry.message for entry in entries if entry.message]

    async def _end_step(self) -> None:
        repeated = steps.repeated_calls(self._state, self._runner.is_write)
        stepped = Stepped(is_idle=len(repeated) == len(self._step.our_calls))
        await self._log.end_step(steps.result_entries(self._step, repeated), stepped)

    # Calls that the user confirms between two turns

    async def _ask_the_user(self, emit: Emit) -> Finished:
        approvals = await confirmations.ask(self._turn, self._log, self._runner.waits, self._runner.deferred)
        self._visible.next_step()
        if self._turn.ask.api != "responses":  # which has an item for it
            output = Output([{"content": confirmation.question(approvals)}])
            self._note(output)
            await emit(output)
        finished = await self._finish(Finish("confirmation", []))
        finished.report.waiting_for = approvals
        self.last_entries[-1].asks = [each.id for each in approvals]
        return finished

    async def _take_answer(self) -> None:
        await self._bill.check()  # a spent budget must not use the answer up
        confirmed = await confirmations.answer(self._turn, self._conversation.draft.entries, self._runner.waits)
        if confirmed:
            self._is_resumed = True
            self._log.add(confirmed)

    # The end

    async def _finish(self, action: Finish) -> Finished:
        step = self._step
        self.last_entries = steps.result_entries(step)
        if self._log.step_entry is None:
            self.last_entries.insert(0, steps.reply_entry(step))
        message = step.reply.extras | self._note_what_is_shown(self.last_entries[-1], action.clients_calls)
        report = self.report(action.stop_reason)
        entries = self._conversation.draft.entries
        message, report.sources = await cite(message, self._turn, report.tool_results, entries, self._links)
        reason = "tool_calls" if action.clients_calls else step.reply.cut_short or "stop"
        reply = step.reply
        return Finished(message, reason, reply.usage, report, reply.last_usage, reply.ignored, reply.stop_sequence)

    def _note_what_is_shown(self, last: Entry, theirs: list[Call]) -> Message:
        """The client's view of the turn, which is kept on its last entry."""
        stored = last.message or {}
        has_hidden_parts = not self._is_only_step or last.role != "assistant" or stored != without_extras(stored)
        needs_our_ids = has_hidden_parts or self._visible.has_early_calls
        if theirs and (needs_our_ids or any(call.arguments is None for call in theirs)):
            # The client will resend this step without its hidden parts, so give it ids that restore them.
            last.aliases = history.new_aliases(self._turn.id, theirs)
        ids = last.aliases or [call.id for call in theirs]
        shown = self._visible.message([call.for_client(each) for call, each in zip(theirs, ids, strict=True)])
        last.hidden = last.role != "assistant"
        if shown != stored and gist(shown) != gist(stored):
            last.shown = shown
        return shown


def check_possible(ask: Ask) -> None:
    if ask.choices != 1:
        raise BadRequestError("n must be 1 in auto mode, which follows one conversation.", param="n")
    for name, instead in (("functions", "tools"), ("function_call", "tool_choice"), ("audio", "standard mode")):
        if name in ask.fields and ask.get(name):
            raise BadRequestError(f"Auto mode does not support {name}; use {instead}.", param=name)


def _max_steps(turn: Turn) -> int:
    asked = turn.ask.options.max_steps
    if turn.agent:
        return min(asked or turn.agent.max_steps, turn.agent.max_steps)
    return asked or _DEFAULT_STEPS


def _wants_json(turn: Turn) -> bool:
    wanted = turn.setting("response_format")
    return isinstance(wanted, dict) and wanted.get("type") in ("json_object", "json_schema")


def _calls_of(answered: Answered) -> list[Call]:
    """The calls of a reply that was cut short never run."""
    if answered.reply.cut_short:
        return []
    taken = {message["tool_call_id"] for message in answered.messages if message["role"] == "tool"}
    return answered.reply.calls(taken)


def _with_legal_name(call: Call) -> Call:
    """A model can make up any name, and OpenAI refuses a transcript that holds an illegal one."""
    name = _NOT_IN_NAMES.sub("_", call.name[:64])
    return call if name == call.name else replace(call, name=name)
