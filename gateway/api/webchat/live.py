"""The turn that a background response is writing."""

from gateway.api.webchat.turns import ChatStep, ChatText, ChatThought, ChatTurn, MoreText
from gateway.api.webchat.viewer import ChatViewer
from gateway.core.reply import kinds_of_text
from gateway.events import Abandoned, ApprovalDecided, ApprovalRequired, Output, ToolCalled, ToolProgress, ToolReturned
from gateway.executor import Approval
from gateway.runs.events import Began
from gateway.runs.following import Feed, News


class LiveTurn:
    def __init__(self, viewer: ChatViewer, feed: Feed, turn: ChatTurn) -> None:
        """`turn` has what the run began after: the question, and the steps of any earlier try at it."""
        self.feed = feed
        self.turn = turn
        turn.state = "running"
        turn.response_id = feed.run_id
        turn.code = None
        turn.problem = None
        self._viewer = viewer
        self._steps: dict[str, ChatStep] = {}
        self._waiting: dict[str, Approval] = {}
        self._more_text = ""
        self._has_changed = False
        """In any other way than by more text."""

    async def catch_up(self) -> ChatTurn | MoreText | None:
        """What is new since the last call."""
        self._more_text = ""
        self._has_changed = False
        async for news, _ in self.feed.so_far():
            if isinstance(news, Output):
                self._write(news)
            else:
                self._has_changed = True
                self._take(news)
        if self._has_changed:
            self.turn.waits = [await self._viewer.wait(each) for each in self._waiting.values()]
            return self.turn
        return MoreText(self._more_text) if self._more_text else None

    def _write(self, output: Output) -> None:
        parts = self.turn.parts
        for field, text in kinds_of_text(output.deltas):
            kind = ChatThought if field == "reasoning" else ChatText
            if kind is ChatThought and (output.is_step_line or not self._viewer.sees_details):
                continue
            last = parts[-1] if parts else None
            if isinstance(last, kind):
                last.text += text
                self._more_text += text
            else:
                parts.append(kind(text.lstrip("\n")))
                self._has_changed = True

    def _take(self, news: News) -> None:
        match news:
            case ToolCalled():
                self._steps[news.call_id] = self._viewer.step(news.tool_name, news.arguments)
                self.turn.parts.append(self._steps[news.call_id])
            case ToolProgress() if news.call_id in self._steps:
                self._steps[news.call_id].progress = news.text
            case ApprovalRequired():
                self._waiting[news.approval.call_id] = news.approval
                if step := self._steps.get(news.approval.call_id):  # a call that code makes has none
                    step.state = "waiting"
            case ApprovalDecided():
                self._waiting.pop(news.call_id, None)
                if step := self._steps.get(news.call_id):
                    step.state = "running" if news.approve else "refused"
            case ToolReturned():
                self._end_call(news)
            case Began():  # code that was waiting has gone with the last worker
                self._waiting = {call_id: each for call_id, each in self._waiting.items() if each.response_id}
            case Abandoned():
                while self.turn.parts and not isinstance(self.turn.parts[-1], ChatStep):
                    self.turn.parts.pop()

    def _end_call(self, returned: ToolReturned) -> None:
        call = returned.report.record()
        self._waiting.pop(call.call_id, None)
        if step := self._steps.get(call.call_id):
            self._viewer.end_step(step, call, returned.report.formatted)
        for made in call.files:
            others = [file for file in self.turn.files if file.name != made.path]
            self.turn.files = [*others, self._viewer.file(made)]
