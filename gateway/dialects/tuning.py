"""Fields that only tune a reply. Where a provider refuses one, in whatever words, it is adjusted or left out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gateway.core.ask import Ask
from gateway.dialects.cures import Body, Cure, without
from gateway.errors import UpstreamError

_IN_ANY_API = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "seed"),
    *("parallel_tool_calls", "service_tier", "user", "safety_identifier", "metadata"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
FIELDS = {
    "chat": (*_IN_ANY_API, "stop", "reasoning_effort", "verbosity", "prediction", "store"),
    "responses": (*_IN_ANY_API, "reasoning.effort", "reasoning.summary", "text.verbosity"),
    "messages": (*_IN_ANY_API, "stop_sequences", "output_config.effort", "thinking.display"),
}
"""By API, as paths. Without `store`, Responses would store the request."""
EFFORT = {"chat": "reasoning_effort", "responses": "reasoning.effort", "messages": "output_config.effort"}
STOPS = ("stop", "stop_sequences")

_SHOWS_REASONING = ("reasoning.summary", "thinking.display")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NAMED_EFFORT = re.compile(rf"\b({'|'.join(_EFFORTS)})\b")
_NO_REASONING = re.compile(
    r"(does not|doesn't) support (thinking|reasoning)\b|(?<!adaptive )\b(thinking|reasoning) is not (supported|enabled)"
    r"|(unsupported|unknown) parameter: \W{0,2}reasoning\W{0,2}( |$)"
)
_QUOTE = r"""[\\'"`]{0,3}"""
_GAP = r"[^.;\n]"
"""Within one sentence."""
_REFUSALS = (
    rf"(unsupported|unknown|unrecogni[sz]ed|unexpected|not support)( [a-z]+){{0,4}}:? \[?{_QUOTE}FIELD",
    rf"FIELD{_QUOTE}:?( [a-z]+){{0,3}} (not (supported|allowed|permitted|available)|unsupported|deprecated)",
    rf"FIELD{_GAP}{{0,80}}(\. )?only (the default|[\d.]+ is allowed)",
    rf"extra_forbidden\W+loc\W+body\W+FIELD{_QUOTE}\]",
    r"loc\W+body\W+FIELD\W+msg\W+extra inputs",
)
_REFUSED_FIELD = ("unsupported_parameter", "unknown_parameter")
_ONLY_ONE_OF_THEM = re.compile(r"temperature\W+(and|or)\W+top_p.{0,40}(both|only one|together)")
_NOT_WHILE_THINKING = re.compile(r"(temperature|top_p|top_k)\W.{0,80}when thinking is")
_HOTTEST = re.compile(r"temperature.{0,80}?(less than or equal to|<=|at most|0(\.0)?(, ?| and |\.\.)) ?(1(\.\d+)?)\b")
_READ_OF_A_MESSAGE = 2000


def cures_for(error: UpstreamError, api: str, body: Body) -> Iterator[Cure]:
    """A value that no model would take is its sender's fault, and has no cure."""
    if error.status not in (400, 422):
        return
    said = error.message[:_READ_OF_A_MESSAGE].lower()
    if other_effort := _other_effort(said, EFFORT[api], body):
        yield other_effort
    elif _ONLY_ONE_OF_THEM.search(said):
        yield _leave_out_beside("top_p", "temperature")
    elif found := _NOT_WHILE_THINKING.search(said):
        yield _leave_out_beside(found[1], "thinking")
    elif found := _HOTTEST.search(said):
        yield _cooled(float(found[4]))
    elif _NO_REASONING.search(said):
        yield Cure("asking for no reasoning", _without_reasoning, field=EFFORT[api])
    else:
        given = [path for path in FIELDS[api] if _value_at(body, path) is not None]
        yield from (leave_out(path) for path in given if _is_refused(path, error, said))


def leave_out(path: str) -> Cure:
    return Cure(f"leaving out {path}", lambda body: _with_value(body, path, None), field=path)


def as_named_in(ask: Ask, paths: Sequence[str]) -> list[str]:
    """Changed fields, in the words of the client's API. What the gateway makes up for, or added, is none."""
    names = []
    for path in paths:
        name = EFFORT[ask.api] if path in EFFORT.values() else path
        if name == "output_config.effort" and _value_at(ask.own_fields, name) is None:
            name = "thinking"
        is_ours = name in _SHOWS_REASONING and _value_at(ask.own_fields, name) is None
        if not (is_ours or name in STOPS):
            names.append(name)
    return names


def _is_refused(path: str, error: UpstreamError, said: str) -> bool:
    if path == error.param and (error.code in _REFUSED_FIELD or path == "reasoning.summary"):
        return True
    if path == "output_config.effort" and "support the effort" in said:
        return True
    if path == "thinking.display":  # the values that it may have depend on headers that we do not send
        return bool(re.search(r"thinking\.(\w+\.)?display", said))
    spelt = re.escape(path).replace("_", "_?")  # Gemini and xAI say `presencePenalty`
    return any(re.search(each.replace("FIELD", rf"(?<![\w.]){spelt}(?!\w|\.\w)"), said) for each in _REFUSALS)


def _other_effort(said: str, path: str, body: Body) -> Cure | None:
    """The nearest of the levels that the refusal lists, and of two the higher."""
    refused = _value_at(body, path)
    offered = set(_NAMED_EFFORT.findall(said)) - {refused, "none"}
    if refused not in _EFFORTS or not offered or not re.search("effort|reasoning|think", said):
        return None
    level = _EFFORTS.index(refused)
    nearest = min(reversed(_EFFORTS), key=lambda each: abs(_EFFORTS.index(each) - level) if each in offered else 99)

    def apply(body: Body) -> Body:
        return _with_value(body, path, nearest) if _value_at(body, path) == refused else body

    return Cure(f"asking for the effort {nearest} in place of {refused}", apply, field=path)


def _leave_out_beside(name: str, other: str) -> Cure:
    def apply(body: Body) -> Body:
        return without(body, name) if other in body else body

    return Cure(f"leaving out {name} beside {other}", apply, field=name)


def _cooled(most: float) -> Cure:
    def apply(body: Body) -> Body:
        given = _value_at(body, "temperature")
        return body | {"temperature": most} if isinstance(given, int | float) and most < given <= 2 else body

    return Cure(f"keeping temperature to {most:g}", apply, field="temperature")


def _without_reasoning(body: Body) -> Body:
    return _with_value(without(body, "reasoning_effort", "reasoning", "thinking"), "output_config.effort", None)


def _value_at(body: Mapping[str, Any], path: str) -> Any:
    value: Any = body
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
        if isinstance(value, msgspec.Raw):
            value = msgspec.json.decode(value)
    return value


def _with_value(body: Body, path: str, value: Any) -> Body:
    """None takes the field out, and with it an object that is then empty."""
    name, _, rest = path.partition(".")
    if rest:
        inner = _value_at(body, name)
        if not isinstance(inner, dict):
            return body
        value = _with_value(inner, rest, value) or None
    return without(body, name) if value is None else body | {name: value}
