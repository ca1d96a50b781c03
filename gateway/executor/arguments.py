"""Checking a call's arguments against its tool's schema, after the conversions that lose nothing."""

from collections.abc import Mapping
from decimal import Decimal
from itertools import islice
from typing import Any

import jsonschema_rs
import msgspec

from gateway.errors import ConfigError
from gateway.toolspec import ToolError

_DEEPEST = 16  # of conversions, so that a schema that refers to itself ends
_TYPE_NAMES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Schema:
    def __init__(self, tool_name: str, parameters: Mapping[str, Any]) -> None:
        self._tool_name = tool_name
        try:
            self._root = msgspec.to_builtins(dict(parameters))
            self._validator = jsonschema_rs.validator_for(self._root, retriever=_no_remote_schemas)
        except (ValueError, TypeError, jsonschema_rs.ReferencingError) as error:
            problem = str(error).partition("\n")[0]
            raise ConfigError(f"The parameters of the tool {tool_name!r} are not a JSON Schema: {problem}") from None

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments to run with. Raises `ToolError`, which tells the model what to mend."""
        try:
            if self._validator.is_valid(arguments):
                return arguments
            arguments = dict(self._convert(arguments, self._root, 0))
            errors = list(islice(self._validator.iter_errors(arguments), 5))
        except ValueError as error:  # a hook has put in something that is not JSON
            raise ToolError(f"Invalid arguments for {self._tool_name}: {error}") from None
        if errors:
            raise ToolError(f"Invalid arguments for {self._tool_name}: {'; '.join(map(_describe, errors))}")
        return arguments

    def _convert(self, value: Any, schema: Any, depth: int) -> Any:
        forms = self._forms(schema, depth)
        if wanted := {name for form in forms for name in _types(form)}:
            value = _as_one_of(wanted, value)
        if isinstance(value, list) and (items := next((form["items"] for form in forms if "items" in form), None)):
            return [self._convert(item, items, depth + 1) for item in value]
        if isinstance(value, dict) and len(objects := [form for form in forms if "properties" in form]) == 1:
            properties, required = objects[0]["properties"], objects[0].get("required", ())
            return {
                name: self._convert(item, properties.get(name), depth + 1)
                for name, item in value.items()
                # Models write null for an argument that they mean to leave out.
                if item is not None or name in required or self._takes_null(properties.get(name), depth)
            }
        return value

    def _forms(self, schema: Any, depth: int) -> list[dict[str, Any]]:
        """The schema and its alternatives, with local references followed."""
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return []
        nested = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
        if (reference := schema.get("$ref", "")).count("/") == 2:
            _, section, name = reference.split("/")
            nested.append(self._root.get(section, {}).get(name))
        return [schema, *(form for each in nested for form in self._forms(each, depth + 4))]

    def _takes_null(self, schema: Any, depth: int) -> bool:
        return any("null" in _types(form) for form in self._forms(schema, depth))


def _types(form: dict[str, Any]) -> set[str]:
    named = form.get("type", ())
    listed = {name for choice in form.get("enum", ()) for name in _TYPE_NAMES[type(choice)]}
    return ({named} if isinstance(named, str) else set(named)) or listed


def _as_one_of(wanted: set[str], value: Any) -> Any:
    if wanted & _TYPE_NAMES.get(type(value), set()):
        return value
    if type(value) is int and "string" in wanted:  # not a float, whose 1.10 has already lost its last digit
        return str(value)
    if not isinstance(value, str):
        return value
    try:
        decoded = msgspec.json.decode(value)
    except (ValueError, RecursionError):
        return value
    if type(decoded) is float:
        if Decimal(repr(decoded)) != Decimal(value.strip()):
            return value
        if decoded.is_integer() and "number" not in wanted:
            decoded = int(Decimal(value.strip()))
    return decoded if wanted & _TYPE_NAMES[type(decoded)] else value


def _describe(error: jsonschema_rs.ValidationError) -> str:
    problem = error.message if len(error.message) < 300 else f"{error.message[:100]} … {error.message[-150:]}"
    path = ".".join(map(str, error.instance_path))
    return f"{path}: {problem}" if path else problem


def _no_remote_schemas(uri: str) -> Any:
    raise ValueError("a schema is never fetched; put it under $defs")
