"""An agent's `show_steps`: its calls and waits as lines of reasoning, which is all that many chat UIs display."""

from collections.abc import Callable

from gateway.events import ApprovalRequired, Event, Output, ToolCalled, ToolReturned

_WAITS = {
    "approval": "waiting for approval",
    "confirmation": "waiting for your confirmation",
    "input": "waiting for your answer",
    "sign_in": "waiting for you to sign in",
}


def line_for(event: Event, title_of: Callable[[str], str], *, follows_thought: bool) -> Output | None:
    """It holds no argument and no result. `follows_thought`: the model's own reasoning has left its line open."""
    if isinstance(event, ToolCalled):
        line = title_of(event.tool_name) + "…"
    elif isinstance(event, ApprovalRequired):
        line = f"{title_of(event.approval.tool_name)}: {_WAITS[event.approval.kind]}…"
    elif isinstance(event, ToolReturned) and not event.report.result.success:
        line = title_of(event.report.metadata.tool_name) + ": failed."
    else:
        return None
    before = "\n\n" if follows_thought else ""
    return Output([{"reasoning_content": f"{before}{line}\n\n"}], is_step_line=True)
