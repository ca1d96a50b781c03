"""The tags of a call: those of its cached result, and those that it ends.

Where a template cannot be filled in, the call is taken to be about every value: such a write ends all entries with a
template of that shape, and such an entry is ended by all writes with one.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from itertools import product
from math import prod
from typing import Any

from gateway.errors import ConfigError
from gateway.tools.source import BUILT_IN, Source

_FIELD = re.compile(r"\{([^{}]+)\}")
_MOST_FILLINGS = 100
_LEAST_LIKENESS = 0.9


class Template:
    """Such as `order:{order_id}`, or `order:{body.id}`. An argument that is a list gives a tag for each item."""

    def __init__(self, text: str) -> None:
        parts = _FIELD.split(text)
        self._texts = parts[::2]
        self.paths = [field.split(".") for field in parts[1::2]]
        self.shape = "{}".join(self._texts)

    def fill(self, arguments: Mapping[str, Any]) -> list[str] | None:
        choices = [_values(arguments, path) for path in self.paths]
        if not 0 < prod(map(len, choices)) <= _MOST_FILLINGS:
            return None
        return [self.shape.format(*values) for values in product(*choices)]


class Tags:
    def __init__(self, tool: str, source: Source, own: Sequence[str], invalidates: Sequence[str] | None) -> None:
        # The built-in tools have no data in common, so each is a source of its own.
        self._source = tool if source is BUILT_IN else f"\0source {source}"
        self.own = _templates(tool, "cache_tags", own)
        self.invalidates = None if invalidates is None else _templates(tool, "invalidates", invalidates)

    def of_entry(self, arguments: Mapping[str, Any]) -> list[str]:
        tags = [self._source]
        for template in self.own:
            tags += template.fill(arguments) or [f"\0unfilled {template.shape}"]
            if template.paths:
                tags.append(f"\0shape {template.shape}")
        return tags

    def ended_by(self, arguments: Mapping[str, Any]) -> list[str]:
        if self.invalidates is None:
            return [self._source]
        tags = []
        for template in self.invalidates:
            tags += template.fill(arguments) or [self._source, f"\0shape {template.shape}"]
            if template.paths:
                tags.append(f"\0unfilled {template.shape}")
        return tags


def check_for_slips(by_tool: Mapping[str, Tags], tools: Collection[str]) -> None:
    """A misspelt name in `invalidates` would end nothing, and leave that tool's entries stale."""
    known = {*tools, *(template.shape for tags in by_tool.values() for template in tags.own)}
    for tool, tags in by_tool.items():
        for template in tags.invalidates or ():
            if template.paths or template.shape in known:
                continue
            problem = f"invalidates of the tool {tool!r} has {template.shape!r}, which is no tool and no tag."
            if "*" in template.shape:
                raise ConfigError(f"{problem} It takes no globs: give those tools one tag in cache_tags.")
            meant = get_close_matches(template.shape, list(tools), 1, _LEAST_LIKENESS)
            if meant:
                raise ConfigError(f"{problem} Did you mean {meant[0]!r}?")


def _templates(tool: str, option: str, texts: Sequence[str]) -> list[Template]:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"{option} of the tool {tool!r} must be a list of texts.")
    for text in texts:
        if not text or re.search("[{}]", _FIELD.sub("", text)):
            raise ConfigError(f"{option} of the tool {tool!r} has {text!r}. Write a tag such as 'order:{{order_id}}'.")
    return [Template(text) for text in texts]


def _values(value: Any, path: Sequence[str]) -> list[str]:
    """Empty unless all of them are there, and are plain. 7, 7.0 and "7" are one value."""
    if isinstance(value, list):
        found = [_values(item, path) for item in value[: _MOST_FILLINGS + 1]]
        return [text for texts in found for text in texts] if all(found) else []
    if path:
        return _values(value.get(path[0]), path[1:]) if isinstance(value, Mapping) else []
    if isinstance(value, bool):
        return [str(value).lower()]
    if isinstance(value, float) and value.is_integer():
        return [str(int(value))]
    return [str(value)] if isinstance(value, str | int | float) else []
