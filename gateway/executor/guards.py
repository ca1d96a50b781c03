"""What may stand between a valid call and its tool: `deny`, then the user's confirmation, then an approver."""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from gateway.core.calls import Call
from gateway.executor.calls import Answer, Approval, CallSite, Question, ToolCall, WaitKind
from gateway.executor.registry import Listing
from gateway.executor.rules import Rule
from gateway.executor.running import RunningCall
from gateway.executor.waits import Waits
from gateway.records import ToolActivity
from gateway.session.records import Untrusted
from gateway.toolspec import ToolError

NOT_CONFIRMED = "The user did not confirm the call, so it did not run."
NOT_APPROVED = "The call was not approved, and did not run."

_SET_BY_A_HOOK = "[set by the gateway]"


class Guards:
    """Of one call, whose arguments have passed the hooks and the schema."""

    def __init__(
        self,
        waits: Waits,
        running: RunningCall,
        listing: Listing,
        look_up: Callable[[], Listing | None],
        asked: Call,
        call: ToolCall,
        activity: ToolActivity,
    ) -> None:
        self.listing = listing
        """It is looked up again after each wait, since the tools may have been reloaded meanwhile."""
        self.has_asked = False
        self._look_up = look_up
        self._waits = waits
        self._running = running
        self._site = running.site
        self._asked = asked
        self._call = call
        self._activity = activity

    async def let_through(self, cause: Untrusted | None, hooked_from: dict[str, Any] | None) -> bool:
        """False: the call waits for a person, and is made again later. Raises `ToolError` if it may not run.

        `cause` makes it need approval. `hooked_from` has the arguments before the hooks, if there are any hooks.
        """
        self._check_deny()
        answer = self._site.confirmation_of(self._asked.id)
        if answer is None and self._needs_confirmation():
            answer = await self._ask(self._question_to_the_user(cause, hooked_from))
            if answer is None:
                return False
        if answer:
            self._activity.confirmed = answer.approve
            self._follow(answer, NOT_CONFIRMED)
            cause = cause or answer.caused_by
        if not (cause or self._was_asked("approval") or self._holds(self.listing.approval)):
            return True
        answer = await self._ask(Question("approval", caused_by=cause))
        if answer is None:
            return False
        self._activity.approved = answer.approve
        self._activity.approver = answer.decided_by
        self._activity.approver_key = answer.decided_with
        self._activity.reason = answer.reason
        self._follow(answer, NOT_APPROVED)
        return True

    def check_all_were_asked(self, cause: Untrusted | None) -> None:
        """A reload during the wait may have added a question, for which it is now too late."""
        if self._needs_confirmation() and not self._activity.confirmed:
            missing = "the user's confirmation"
        elif cause and not self._activity.approved:
            missing = "approval"
        else:
            return
        raise ToolError(f"This call of {self.listing.name!r} now needs {missing}, so it did not run. Make it again.")

    def _holds(self, rule: Rule | None) -> bool:
        return rule is not None and rule.holds(self._site.policy, self._call.arguments)

    def _check_deny(self) -> None:
        if self._holds(self.listing.deny):
            raise ToolError(
                f"This call of {self.listing.name!r} is not permitted: a rule denies it, so it did not run."
            )

    def _needs_confirmation(self) -> bool:
        is_wanted = self._site.wants_confirmation(self.listing.name) or self._was_asked("confirmation")
        return is_wanted or self._holds(self.listing.confirm)

    def _was_asked(self, kind: WaitKind) -> bool:
        """By an earlier try at this call. Its answer holds, whatever the rules say now."""
        resumable = self._site.resumable(self._asked.id, kind)
        return bool(resumable and resumable.announced)

    def _question_to_the_user(self, cause: Untrusted | None, hooked_from: dict[str, Any] | None) -> Question:
        shown = self._call.arguments
        if hooked_from is not None:
            shown = _without_additions(shown, hooked_from)
        shown = self._running.secrets.redact_data(shown)
        return Question("confirmation", caused_by=cause, shown=shown, asked=self._asked)

    async def _ask(self, question: Question) -> Answer | None:
        site = self._site
        activity = self._activity
        if site.is_ahead:
            raise ToolError("The call would wait for a person, so it was not prefetched.")
        self.has_asked = True
        masked = ToolCall(self._call.name, self._running.secrets.redact_data(self._call.arguments), self._call.ctx)
        began = monotonic()
        try:
            answer = await self._waits.ask(site, masked, question, partial(_announce, site, self._asked))
        finally:
            waited = monotonic() - began
            activity.waited += waited
        if answer is None:
            activity.is_parked = True
            return None
        site.decided(self._asked.id, question.kind, answer)
        before = max(answer.waited - waited, 0)
        activity.seconds_before += before
        activity.waited += before
        return answer

    def _follow(self, answer: Answer, refusal: str) -> None:
        """A call that is made again has passed its hooks again, but runs as the person decided it."""
        if not answer.approve:
            raise ToolError(f"{refusal} {answer.reason or ''}".strip())
        listing = self._look_up()
        if listing is None:
            raise ToolError(f"The tool {self.listing.name!r} has changed or is no longer offered, so nothing ran.")
        self.listing = listing
        if answer.arguments is not None:
            masked = self._running.secrets.redact_data(self._call.arguments)
            self._call.arguments = _as_decided(self._call.arguments, masked, answer.arguments)
        self._check_deny()


def _as_decided(arguments: dict[str, Any], masked: dict[str, Any], decided: dict[str, Any]) -> dict[str, Any]:
    """The `decided` arguments. Secrets are masked there, so one that still looks the same is taken from the call."""
    if masked == decided:
        return arguments
    unchanged = {
        name: value for name, value in arguments.items() if name in decided and masked.get(name) == decided[name]
    }
    return decided | unchanged


def _without_additions(value: Any, given: Any) -> Any:
    """For the user, who must not see a hook's text, such as a credential. A number shows as it will run."""
    if isinstance(value, dict) and isinstance(given, dict):
        return {name: _without_additions(each, given[name]) for name, each in value.items() if name in given}
    if isinstance(value, list) and isinstance(given, list) and len(value) == len(given):
        return [_without_additions(*pair) for pair in zip(value, given, strict=True)]
    is_the_models = value == given or value == str(given) or (isinstance(given, str) and _decoded(given) == value)
    if is_the_models or value is None or isinstance(value, int | float):
        return value
    return _SET_BY_A_HOOK


def _decoded(text: str) -> Any:
    """Validation reads JSON that a model has given as text."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


def _announce(site: CallSite, asked: Call, approval: Approval) -> None:
    # A hook may have added what a browser must not see.
    if approval.kind == "approval" and site.policy.principal.proof == "token":
        approval = msgspec.structs.replace(approval, arguments=asked.arguments)
    site.awaiting_approval(approval)
