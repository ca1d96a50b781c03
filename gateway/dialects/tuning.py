"""Fields that only tune a reply. Where a provider refuses one, in whatever words, it is adjusted or left out."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from gateway.core.ask import Ask
from gateway.dialects import faults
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

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_k": (1, 10**6),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0, 2),
    "seed": (-(2**63), 2**63 - 1),
}
"""The fields of sampling, each with the values that some model takes."""
_TIERS = ("auto", "default", "flex", "scale", "priority", "fast", "ultrafast", "standard_only")
_THINKING = (*EFFORT.values(), "thinking.type")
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
    rf"(unsupported|unknown|unrecogni[sz]ed|unexpected|n[o']t support)( [a-z]+){{0,4}}:? \[?{_QUOTE}FIELD",
    rf"FIELD{_QUOTE}:?( [a-z]+){{0,3}} (not (supported|allowed|permitted|available)|unsupported|deprecated)",
    rf"FIELD{_GAP}{{0,80}}(\. )?only (the default|[\d.]+ is allowed)",
    rf"extra_forbidden\W+loc\W+body\W+FIELD{_QUOTE}\]",
    r"loc\W+body\W+FIELD\W+msg\W+extra inputs",
)
_REFUSED_FIELD = ("unsupported_parameter", "unknown_parameter")
_ONLY_ONE_OF_THEM = re.compile(r"temperature\W+(and|or)\W+top_p.{0,40}(both|only one|together)")
_NOT_WHILE_THINKING = re.compile(r"(temperature|top_p|top_k)\W.{0,80}when thinking is")
_NUMBER = r"(\d+(?:\.\d+)?)"
_HOTTEST = re.compile(r"temperature.{0,80}?(less than or equal to|<=|at most|0(\.0)?(, ?| and |\.\.)) ?(1(\.\d+)?)\b")
_RANGE_OF_TEMPERATURE = re.compile(rf"temperature.{{0,80}}?([\[(]){_NUMBER}, ?{_NUMBER}([\])])")
_INSIDE_AN_OPEN_RANGE = 0.01
_NAMES_THE_LIMIT = re.compile(r"max(imum)?[_ ]?((completion|output|new)[_ ]?)?tokens")
_HIGHEST_LIMIT = re.compile(
    r"(?:at most|less than or equal to|<=|limit (?:of|is)|not exceed|>|\[1,|between 1 and|\(inclusive\) to)"
    r"\W{0,3}(\d{2,9})\b( \(exclusive)?"
)
_WINDOW_AND_PROMPT = re.compile(
    r"context length is (\d{1,9}) tokens.{0,80}?\b(\d{1,9}) (?:input tokens|in the messages)"
)
_DEPENDS_ON_THE_PROMPT = re.compile(r"\b(prompt|inputs|input tokens|messages|remain\w*|left|afford)\b")
_LEAST_ROOM = 1024
"""With less of the window left for the reply, it is the prompt that is too long."""
_OTHER_NAMES = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), r"penalty"),
    **dict.fromkeys(EFFORT.values(), r"effort|(reasoning|thinking) is|(reasoning|thinking).?level"),
    **dict.fromkeys(STOPS, r"stop.?(sequences?|words?)"),
}
_READ_OF_A_MESSAGE = 2000


class Refusal:
    """What one refusal says of the fields of its request. All callers share what is learnt from it, so each cure is
    for no more requests than the refusal speaks of."""

    def __init__(self, error: UpstreamError, api: str, body: Body, uncured: Body) -> None:
        self._error = error
        self._api = api
        self._body = body
        self._uncured = uncured
        self._said = error.message[:_READ_OF_A_MESSAGE].lower()
        self._given = [path for path in FIELDS[api] if _value_at(body, path) is not None]

    def cures(self) -> Iterator[Cure]:
        """Where its words are known. The mildest comes first."""
        if self._error.status not in (400, 422):
            return
        said = self._said
        effort = EFFORT[self._api]
        if faults.names_responses(self._error):
            if effort in said:
                yield replace(_leave_out_beside(effort, "tools"), is_last_resort=True)
            return
        if other_effort := _other_effort(said, effort, self._body):
            yield other_effort
        if _ONLY_ONE_OF_THEM.search(said):
            yield _leave_out_beside("top_p", "temperature")
        if found := _NOT_WHILE_THINKING.search(said):
            yield _leave_out_beside(found[1], "thinking")
        yield from filter(None, (_other_temperature(said), _lower_limit(said)))
        if _NO_REASONING.search(said):
            yield Cure("asking for no reasoning", _without_reasoning, field=effort)
        yield from (self._leave_out(path) for path in self._given if _is_refused(path, self._error, said))

    def guesses(self) -> Iterator[Cure]:
        """Where it only mentions a field. A value that no model would take is its sender's fault, and has no cure."""
        error = self._error
        if error.status not in (400, 422) or faults.is_overflow(error) or faults.names_responses(error):
            return
        for path in self._given:
            if _is_taken_somewhere(path, _value_at(self._body, path)) and self._mentions(path):
                yield self._only_with_these(leave_out(path), (path, *_THINKING, "temperature", "top_p"))

    def _mentions(self, path: str) -> bool:
        if self._error.param and self._error.param.partition("[")[0] in FIELDS[self._api]:
            return self._error.param.partition("[")[0] == path
        if self._error.param or "schema" in self._said:  # a tool may well have an argument of that name
            return False
        names = [_spelt(path), _OTHER_NAMES.get(path)]
        if path == "service_tier":
            names.append(_value_at(self._body, path))
        return any(re.search(rf"\b({name})\b", self._said) for name in names if name)

    def _leave_out(self, path: str) -> Cure:
        value = _value_at(self._body, path)
        if path in _RANGES and _is_taken_somewhere(path, value):  # many models take these only while they do not think
            return self._only_with_these(leave_out(path), _THINKING)
        is_of_the_value = isinstance(value, str) and re.search(rf"\b{re.escape(value[:20].lower())}", self._said)
        if is_of_the_value or path in (*_RANGES, "service_tier"):
            return self._only_with_these(leave_out(path), (path,))
        return leave_out(path)

    def _only_with_these(self, cure: Cure, paths: Sequence[str]) -> Cure:
        """For requests that have at those paths what this one has."""
        mark = _digest(self._uncured, paths)
        return replace(
            cure, name=f"{cure.name}, with the settings {mark}", is_for=lambda body: _digest(body, paths) == mark
        )


def leave_out(path: str) -> Cure:
    return Cure(f"leaving out {path}", lambda body: _with_value(body, path, None), field=path)


def as_named_in(ask: Ask, paths: Sequence[str]) -> list[str]:
    """Changed fields, in the words of the client's API. What the gateway makes up for, or added, is none."""
    names = []
    for path in paths:
        name = EFFORT[ask.api] if path in EFFORT.values() else path
        if name in _LIMITS:
            if ask.max_tokens is None:
                continue
            name = _limit_of(ask)
        if name == "output_config.effort" and _value_at(ask.own_fields, name) is None:
            name = "thinking"
        is_ours = name in _SHOWS_REASONING and _value_at(ask.own_fields, name) is None
        if not (is_ours or name in STOPS):
            names.append(name)
    return names


def _limit_of(ask: Ask) -> str:
    if ask.api == "responses":
        return "max_output_tokens"
    return "max_completion_tokens" if "max_completion_tokens" in ask.fields else "max_tokens"


def _is_taken_somewhere(path: str, value: Any) -> bool:
    if path in _RANGES:
        least, most = _RANGES[path]
        return isinstance(value, int | float) and least <= value <= most
    if path in STOPS:
        return isinstance(value, str) or (isinstance(value, list) and all(isinstance(each, str) for each in value))
    if path in EFFORT.values():
        return value in _EFFORTS
    return path == "service_tier" and value in _TIERS


def _digest(body: Body, paths: Sequence[str]) -> str:
    """So that no client's values are kept, or logged."""
    return hashlib.sha256(repr([_value_at(body, path) for path in paths]).encode()).hexdigest()[:12]


def _spelt(path: str) -> str:
    """Gemini and xAI say `presencePenalty`, and Bedrock says `stopSequences`."""
    return "stop(_?sequences)?" if path in STOPS else re.escape(path).replace("_", "_?")


def _is_refused(path: str, error: UpstreamError, said: str) -> bool:
    if path == error.param and (error.code in _REFUSED_FIELD or path == "reasoning.summary"):
        return True
    if path == "output_config.effort" and "support the effort" in said:
        return True
    if path == "thinking.display":  # the values that it may have depend on headers that we do not send
        return bool(re.search(r"thinking\.(\w+\.)?display", said))
    field = rf"(?<![\w.]){_spelt(path)}(?!\w|\.\w)"
    return any(re.search(each.replace("FIELD", field), said) for each in _REFUSALS)


def _other_effort(said: str, path: str, body: Body) -> Cure | None:
    """The nearest of the levels that the refusal lists, and of two the higher."""
    refused = _value_at(body, path)
    offered = set(_NAMED_EFFORT.findall(said)) - {refused, "none"}
    if refused not in _EFFORTS or not offered or not re.search("effort|reasoning|think|level", said):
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


def _other_temperature(said: str) -> Cure | None:
    if found := _RANGE_OF_TEMPERATURE.search(said):
        least = float(found[2]) + _INSIDE_AN_OPEN_RANGE * (found[1] == "(")
        most = float(found[3]) - _INSIDE_AN_OPEN_RANGE * (found[4] == ")")
    elif found := _HOTTEST.search(said):
        least = 0
        most = float(found[4])
    else:
        return None

    def apply(body: Body) -> Body:
        given = _value_at(body, "temperature")
        if not _is_taken_somewhere("temperature", given) or least <= given <= most:
            return body
        return body | {"temperature": min(max(given, least), most)}

    return Cure(f"keeping temperature between {least:g} and {most:g}", apply, field="temperature")


def _lower_limit(said: str) -> Cure | None:
    """A client of Anthropic's API has to set a limit, and sets one that suits Claude."""
    if found := _WINDOW_AND_PROMPT.search(said):
        room = int(found[1]) - int(found[2])
        return replace(_at_most(room), lasting=False) if room >= _LEAST_ROOM else None
    named = _NAMES_THE_LIMIT.search(said)
    found = _HIGHEST_LIMIT.search(said, named.start()) if named else None
    if not found:
        return None
    most = int(found[1]) - bool(found[2])
    if not _DEPENDS_ON_THE_PROMPT.search(said):
        return _at_most(most)
    return replace(_at_most(most), lasting=False) if most >= _LEAST_ROOM else None


def _at_most(most: int) -> Cure:
    def apply(body: Body) -> Body:
        limits = {name: _value_at(body, name) for name in _LIMITS}
        return body | {name: most for name, limit in limits.items() if isinstance(limit, int) and limit > most}

    return Cure(f"asking for at most {most} tokens", apply, field="max_tokens")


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
