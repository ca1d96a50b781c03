"""What providers of the Messages API refuse, and what they take instead."""

import re

from gateway.dialects import tool_images
from gateway.dialects.cures import Body, Cure, Remedy, without
from gateway.dialects.messages.blocks import THINKING_BLOCKS

_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 24_576}
_SMALLEST_BUDGET = 1024
_NOT_SUPPORTED = r"\W{0,3} is (?:not supported|deprecated)"


def _without_earlier_thinking(body: Body) -> Body:
    turns = [
        turn | {"content": [block for block in turn["content"] if block["type"] not in THINKING_BLOCKS]}
        for turn in body["messages"]
    ]
    return body | {"messages": turns}


def _without_any_thinking(body: Body) -> Body:
    return without(_without_earlier_thinking(body), "thinking")


def _without_effort(body: Body) -> Body:
    rest = without(body.get("output_config", {}), "effort")
    return without(body, "output_config") | ({"output_config": rest} if rest else {})


def _with_budget(body: Body) -> Body:
    """Older models think within a budget, which has to leave room for the answer."""
    if _kind_of_thinking(body) != "adaptive":
        return body
    budget = min(_BUDGETS.get(body.get("output_config", {}).get("effort"), 8192), body["max_tokens"] * 3 // 4)
    if budget < _SMALLEST_BUDGET:
        return without(_without_effort(body), "thinking")
    return _without_effort(body) | {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _with_effort(body: Body) -> Body:
    """Current models take no budget."""
    if _kind_of_thinking(body) != "enabled":
        return body
    budget = body["thinking"].get("budget_tokens") or 0
    effort = next((name for name in ("low", "medium") if budget <= _BUDGETS[name]), "high")
    thinking = {"type": "adaptive", "display": body["thinking"].get("display") or "summarized"}
    return body | {"thinking": thinking, "output_config": {"effort": effort} | body.get("output_config", {})}


def _least_thinking(refusal: re.Match[str]) -> Cure:
    """For a model that cannot be told not to think, or not in those words."""
    refused = refusal[1]
    instead = "between_tools" if refused == "disabled" and "between_tools" in refusal.string else None

    def apply(body: Body) -> Body:
        if _kind_of_thinking(body) != refused:
            return body
        return body | {"thinking": {"type": instead}} if instead else without(body, "thinking")

    return Cure(f"replacing the thinking {refused} with {instead or 'the usual'}", apply, field="thinking")


def _kind_of_thinking(body: Body) -> object:
    thinking = body.get("thinking")
    return thinking.get("type") if isinstance(thinking, dict) else None


REMEDIES = [
    *tool_images.MESSAGES_REMEDIES,
    # A signature covers the tools and the messages before it, so trimming, or a tool that is found, makes it stale.
    Remedy(
        r"invalid .?(signature|data).? in .?(redacted_)?thinking|thinking.{0,100}(cannot be modified|is bound to)",
        Cure("leaving out earlier thinking", _without_earlier_thinking, lasting=False, drops_reasoning=True),
    ),
    # Where thinking is on, a step's calls must follow it. Those that another provider made do not.
    Remedy(
        r"expected .?thinking.? or .?redacted_thinking|must start with a thinking block",
        Cure("taking this step without thinking", _without_any_thinking, lasting=False, drops_reasoning=True),
    ),
    Remedy(
        rf"adaptive thinking is not supported|thinking.type.adaptive{_NOT_SUPPORTED}|input tag .?adaptive",
        Cure("thinking within a budget", _with_budget),
    ),
    Remedy(
        rf"thinking.type.enabled{_NOT_SUPPORTED}|budget_tokens{_NOT_SUPPORTED}",
        Cure("thinking with an effort, and no budget", _with_effort, field="thinking.budget_tokens"),
    ),
    Remedy(rf"thinking.type.(disabled|between_tools){_NOT_SUPPORTED}", _least_thinking),
]
