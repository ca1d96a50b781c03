"""A guard under a misspelt name would guard nothing: a refund would run without its approval.

Start-up refuses such a name. Where its MCP server has yet to list its tools, those are refused once they are known.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from gateway.common.patterns import is_glob, matches, matching
from gateway.common.words import did_you_mean
from gateway.errors import ConfigError
from gateway.executor import rules
from gateway.tools.source import Source
from gateway.toolspec import ToolError

log = logging.getLogger("toolway")

_NEAR = 0.8


def guarded(options: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The names and globs under `tools` that have a guard. Raises `ConfigError` for a rule that is wrong."""
    found = []
    for pattern, given in options.items():
        guards = [name for name in rules.GUARDS if given.get(name) is not None]
        can_hold = [rules.check(given[name], f"tools.{pattern}.{name}") for name in guards]
        if any(can_hold):
            found.append(pattern)
    return found


def check_operations(options: Mapping[str, Mapping[str, Any]], api: str, operations: list[str]) -> None:
    """An API's document has all its names, so any option for another name is a mistake."""
    guards = guarded(options)
    for pattern in options:
        is_checked = pattern.startswith(f"{api}__") and (pattern in guards or not is_glob(pattern))
        if is_checked and not matching([pattern], operations):
            raise ConfigError(
                f"tools.{pattern} names no operation of openapi.{api}.{did_you_mean(pattern, operations)}"
            )


class IdleGuards:
    """Those that have matched no tool yet. One whose tool has come and gone was spelt right."""

    def __init__(self, options: Mapping[str, Mapping[str, Any]]) -> None:
        self._options = options
        self._guards = guarded(options)
        self.patterns = list(self._guards)

    def saw(self, name: str) -> None:
        if self.patterns:
            self.patterns = [pattern for pattern in self.patterns if not matches([pattern], name)]

    def learn_from(self, earlier: "IdleGuards") -> None:
        self.patterns = [each for each in self.patterns if each in earlier.patterns or each not in earlier._guards]

    def check(self, source_of: Mapping[str, Source], sources: Sequence[Source], may_be_off: Collection[str]) -> None:
        """Once the sources have started. `source_of` has the tools that there are."""
        for name in may_be_off:
            self.saw(name)
        listed = set(source_of.values())
        for pattern in self.patterns:
            owners = [source for source in sources if _may_name(source, pattern)]
            is_undecided = any(source.kind == "API" or source not in listed for source in owners)
            if is_undecided or matching([pattern], _left_out(owners)):
                continue
            if not pattern.startswith("*"):
                raise ConfigError(f"{_problem(pattern)}{did_you_mean(pattern, source_of)}")
            log.warning(_problem(pattern))  # it is not of one source, and may be meant for tools that are yet to come

    def check_call(self, name: str, source: Source) -> None:
        """A user's own list may rightly lack a tool, so there only a name that is near the guard's is refused."""
        if source.kind != "MCP server":
            return
        for pattern in self.patterns:
            if not _may_name(source, pattern) or matching([pattern], _left_out([source])):
                continue
            if source.is_per_user and (name in self._options or not _is_near(pattern, name, source)):
                continue
            log.warning("%s A call of %s was refused. Mend the name.", _problem(pattern), name)
            raise ToolError(f"The tool {name!r} cannot run until the configuration is mended: {_problem(pattern)}")


def _may_name(source: Source, pattern: str) -> bool:
    has_no_prefix = source.name_of("tool") == "tool"
    if has_no_prefix and "__" not in pattern:
        return not pattern.startswith("*")
    return pattern.startswith(f"{source.name}__")


def _left_out(sources: Iterable[Source]) -> list[str]:
    return [source.name_of(each.tool) for source in sources for each in source.left_out]


def _is_near(pattern: str, name: str, source: Source) -> bool:
    prefix = f"{source.name}__"
    meant = pattern.removeprefix(prefix).casefold()
    name = name.removeprefix(prefix).casefold()
    if meant.endswith("*"):
        meant = meant.rstrip("*")
        name = name[: len(meant)]
    return bool(get_close_matches(meant, [name], cutoff=_NEAR))


def _problem(pattern: str) -> str:
    return f"tools.{pattern} names no tool, so it guards nothing."
