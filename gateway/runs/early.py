"""Starting a cached tool's call as soon as the model has written it, while the rest of its reply streams."""

import asyncio
from typing import Self

from gateway.core.ask import Ask
from gateway.core.calls import Call, read_arguments
from gateway.core.messages import without_system_prompt
from gateway.prefetch import Prefetcher
from gateway.runs.calls import CallRunner
from gateway.runs.loop import State
from gateway.upstream import ModelQuestion

_LOOK_SECONDS = 0.03
"""The wait between a piece of a call and a look at it. Most replies end right after their last call, and that one is
then made once, in the usual way."""


class EarlyCalls:
    """Of one step. Each is a prefetch, which the step's own call then joins or finds in the cache."""

    def __init__(self, prefetcher: Prefetcher, runner: CallRunner, ask: Ask, state: State) -> None:
        self._prefetcher = prefetcher
        self._runner = runner
        self._most = prefetcher.executor.limits.calls_per_step
        if ask.max_tool_calls is not None:
            self._most = min(self._most, max(ask.max_tool_calls - len(state.reports), 0))
        self._timer: asyncio.TimerHandle | None = None
        self._question: ModelQuestion | None = None
        self._seen = 0
        self._follows_untrusted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._question = None

    def reply_grew(self, question: ModelQuestion) -> None:
        if question is not self._question:  # the first try, or another
            self._question = question
            self._seen = 0
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._timer = None
        question = self._question
        if question is None or question.reply.cut_short:
            return
        drafts = question.reply.drafts
        for draft in drafts[self._seen : self._most]:
            if not (draft.pieces and draft.pieces[-1].rstrip().endswith("}")):
                return
            text = "".join(draft.pieces)
            arguments = read_arguments(text)
            if arguments is None or (not arguments and draft is drafts[-1]):  # some providers open every call with {}
                return
            self._seen += 1
            if not self._start(Call(draft.id, draft.name, text, arguments), question):
                self._seen = self._most
                return

    def _start(self, written: Call, question: ModelQuestion) -> bool:
        """False if the call may write, so that those after it have to wait for it."""
        toolset = self._runner.toolset
        call = toolset.unwrapped(written)
        listing = self._prefetcher.executor.tools_of(toolset.policy).get(call.name)
        if listing is None or listing.side_effects or toolset.is_the_clients(call.name):
            return False
        is_free = listing.after_untrusted == "allow" or not self._follows_untrusted
        self._follows_untrusted |= listing.untrusted
        if is_free and call.arguments is not None:
            messages = without_system_prompt(question.prompt.messages)
            self._prefetcher.start(self._runner, listing, call.arguments, messages)
        return True
