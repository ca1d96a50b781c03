"""A prompt as a request to the Messages API."""

from typing import Any

from gateway.core.prompt import Prompt
from gateway.dialects import fields as given
from gateway.dialects.base import Destination
from gateway.dialects.cures import Body
from gateway.dialects.messages import schemas
from gateway.dialects.messages.blocks import Block, system_blocks, turns

_HINTS = (
    *("frequency_penalty", "presence_penalty", "verbosity", "user", "metadata", "safety_identifier"),
    *("service_tier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_USUAL_MAX_TOKENS = 32_000
_ONLY_JSON = "Answer with one JSON object, and with nothing before or after it, not even a code fence."
_BREAKPOINT = {"type": "ephemeral"}


def write_request(prompt: Prompt, to: Destination) -> Body:
    fields = given.fields_of(prompt, refused=("system",), hints=_HINTS)
    body: Body = {"model": to.model, "messages": turns(prompt.messages)}
    system = system_blocks(prompt.messages)
    output: dict[str, Any] = given.take(fields, "output_config", dict) or {}

    body["max_tokens"] = given.take_max_tokens(fields) or _usual_max_tokens(fields, to.window)
    if stop := given.take(fields, "stop", str | list[str]):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if (temperature := given.take(fields, "temperature", float)) is not None:
        body["temperature"] = min(temperature, 1)  # Chat's goes up to 2
    effort = given.take(fields, "reasoning_effort", str)
    if thinking := _thinking(effort, is_shown=given.wants_reasoning(prompt)):
        fields.setdefault("thinking", thinking)
    if effort not in (None, "none"):
        output["effort"] = "low" if effort == "minimal" else effort

    wanted = given.take(fields, "response_format", given.ResponseFormat) or given.ResponseFormat()
    if wanted.type == "json_schema" and wanted.json_schema.schema:
        output["format"] = {"type": "json_schema", "schema": schemas.enforceable(wanted.json_schema.schema)}
    elif wanted.type != "text":
        system.append({"type": "text", "text": _ONLY_JSON})

    one_at_a_time = given.take(fields, "parallel_tool_calls", bool) is False
    if prompt.tools:
        body |= _tools_and_choice(prompt, one_at_a_time)
    if system:
        body["system"] = system
    if output:
        body["output_config"] = output
    if prompt.stream:
        body["stream"] = True
    if not prompt.is_one_off and "cache_control" not in fields:
        _add_breakpoints(body)
    return fields | body


def _thinking(effort: str | None, *, is_shown: bool) -> Body | None:
    """Current models think unless they are told not to, and show it only when asked."""
    if effort == "none":
        return {"type": "disabled"}
    if is_shown:
        return {"type": "adaptive", "display": "summarized"}
    return {"type": "adaptive"} if effort else None


def _usual_max_tokens(fields: dict[str, Any], window: int) -> int:
    """The API demands a limit, and one that is above any budget for thinking."""
    thinking = fields.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    usual = min(_USUAL_MAX_TOKENS, window // 4)
    return max(usual, budget + usual // 4) if isinstance(budget, int) else usual


def _tools_and_choice(prompt: Prompt, one_at_a_time: bool) -> Body:
    tools = given.tools_of(prompt)
    chosen = given.read_tool_choice(prompt.tool_choice)
    if isinstance(chosen, given.AllowedToolsChoice):
        names = {tool.spec.name for tool in chosen.tools}
        tools = [tool for tool in tools if tool.spec.name in names]
        chosen = chosen.mode
    if not tools:
        return {}
    choice: dict[str, Any]
    if isinstance(chosen, str):
        choice = {"type": "any" if chosen == "required" else chosen}
    else:
        choice = {"type": "tool", "name": chosen.spec.name}
    if one_at_a_time and chosen != "none":
        choice["disable_parallel_tool_use"] = True
    fields: Body = {"tools": list(map(_tool, tools))}
    if choice != {"type": "auto"}:
        fields["tool_choice"] = choice
    return fields


def _tool(tool: given.ToolEntry) -> Block:
    if tool.type != "function":
        raise given.CannotCarryError("tools", f"a tool of the type {tool.type[:50]!r}")
    spec = tool.spec
    schema = schemas.as_plain_object(spec.parameters or {})
    described = {"name": spec.name, "input_schema": schemas.enforceable(schema) if spec.strict else schema}
    optional = {"description": spec.description, "strict": spec.strict, "cache_control": tool.cache_control}
    return described | {name: value for name, value in optional.items() if value}


def _add_breakpoints(body: Body) -> None:
    """Mark what the provider should cache, unless the client has made its own choice.

    One mark ends the tools and the system prompt, which many conversations share. One ends this request. One ends the
    request before it, because the provider looks back only 20 blocks for what it has cached.
    """
    preamble = [*body.get("tools", ()), *body.get("system", ())]
    if any("cache_control" in block for block in preamble):
        return
    if any("cache_control" in block for turn in body["messages"] for block in turn["content"]):
        return
    ends_of_requests = [turn["content"][-1] for turn in body["messages"] if turn["role"] == "user"]
    for block in preamble[-1:] + ends_of_requests[-2:]:
        block["cache_control"] = _BREAKPOINT
