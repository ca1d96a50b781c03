"""`deny`, `confirm` and `approval`: each is true, false, or a CEL expression over a call."""

import logging
import re
from contextlib import suppress
from typing import Any

import msgspec

from gateway.common.words import did_you_mean
from gateway.errors import ConfigError
from gateway.executor.arguments import Schema
from gateway.executor.validation import Paths
from gateway.identity import Policy

log = logging.getLogger("toolway")

GUARDS = ("deny", "confirm", "approval")

_VARIABLES = ("arguments", "user", "groups", "context")
_TYPES = ("bool", "bytes", "double", "int", "list", "map", "null_type", "optional", "string", "type", "uint")
_FUNCTIONS = (
    *("contains", "endsWith", "matches", "size", "startsWith"),
    *("bytes", "double", "duration", "dyn", "int", "string", "timestamp", "type", "uint"),
    *("getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear", "getFullYear", "getMonth"),
    *("getHours", "getMilliseconds", "getMinutes", "getSeconds"),
    *("hasValue", "none", "of", "ofNonZeroValue", "or", "orValue", "value"),
)
_BOUND = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|filter|map)\s*\(\s*(\w+)\s*,")


class Rule:
    """This one holds for every call."""

    source = "true"

    def holds(self, policy: Policy, arguments: dict[str, Any]) -> bool:
        return True


class _Expression(Rule):
    def __init__(self, source: str, option: str, schema: Schema) -> None:
        self.source = source
        self._option = option
        self._schema = schema
        self._program = _compile(source, option)
        self._reads = {name: _paths_from(name, source) for name in self._program.variables() if name in _VARIABLES}
        self._has_failed = False

    def holds(self, policy: Policy, arguments: dict[str, Any]) -> bool:
        """One that fails, or gives no boolean, holds."""
        try:
            values = {name: self._value(name, policy, arguments) for name in self._reads}
            outcome = self._program.execute(values)
        except BaseException as error:  # a panic in the library is no `Exception`
            if isinstance(error, KeyboardInterrupt):
                raise
            return self._failed(f"raised {type(error).__name__}")  # its message may quote an argument
        if not isinstance(outcome, bool):
            return self._failed(f"gave a {type(outcome).__name__}")
        return outcome

    def _value(self, name: str, policy: Policy, arguments: dict[str, Any]) -> Any:
        if name == "arguments":
            return self._schema.with_defaults(arguments, self._reads[name])
        if name == "user":
            return policy.user
        if name == "groups":
            return policy.principal.groups
        return {} if policy.context is None else _only(self._reads[name], policy.context)

    def _failed(self, how: str) -> bool:
        if not self._has_failed:
            self._has_failed = True
            log.warning("%s %s, which counts as true. This is logged once.", self._option, how)
        return True


_ALWAYS = Rule()


def rule_of(given: bool | str, option: str, schema: Schema) -> Rule | None:
    """None for false. `option` is where it was given, such as `tools.refund.deny`."""
    value = _read(given, option)
    if isinstance(value, str):
        return _Expression(value, option, schema)
    return _ALWAYS if value else None


def check(given: bool | str, option: str) -> bool:
    """Whether it can hold. Raises `ConfigError` if it is no rule."""
    value = _read(given, option)
    if isinstance(value, str):
        _compile(value, option)
    return value is not False


def _read(given: object, option: str) -> bool | str:
    if isinstance(given, bool):
        return given
    with suppress(msgspec.ValidationError):  # from the environment, true and false come as text
        return msgspec.convert(given, bool, strict=False)
    if not isinstance(given, str):
        raise ConfigError(f"{option} must be true, false or a CEL expression.")
    return given


def _compile(source: str, option: str) -> Any:
    import cel

    try:
        program = cel.compile(source)
    except ValueError as error:
        raise ConfigError(f"{option} is not a CEL expression. {error}") from None
    known = {*_VARIABLES, *_TYPES, *_BOUND.findall(source)}
    for name in program.variables():
        if name not in known:
            advice = did_you_mean(name, _VARIABLES) or f" A rule has {', '.join(_VARIABLES)}."
            raise ConfigError(f"{option} names the unknown variable {name!r}.{advice}")
    for name in program.functions():
        if name.isalnum() and name not in _FUNCTIONS:
            raise ConfigError(f"{option} calls the unknown function {name!r}.{did_you_mean(name, _FUNCTIONS)}")
    return program


def _paths_from(variable: str, source: str) -> Paths:
    """What the expression may read of it. Handing a value to the library costs more than evaluating does."""
    chains = []
    for chain, is_called in re.findall(rf"\b{variable}\b((?:\.\w+)*)(\s*[(/])?", source):  # a comment may hide the (
        names = chain.split(".")[1:]
        chains.append(names[:-1] if is_called else names)
    return _as_tree(chains)


def _as_tree(chains: list[list[str]]) -> Paths:
    if not all(chains):
        return {}
    firsts = {chain[0] for chain in chains}
    return {first: _as_tree([chain[1:] for chain in chains if chain[0] == first]) for first in firsts}


def _only(paths: Paths, value: Any) -> Any:
    if not paths or not isinstance(value, dict):
        return value
    return {name: _only(rest, value[name]) for name, rest in paths.items() if name in value}
