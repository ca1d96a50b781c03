"""Validating arguments against a schema, after the conversions that lose nothing.

This file also runs as a script, for a check that may be costly. To start quickly, it imports nothing of Toolway's.
"""

import resource
import sys
from collections.abc import Collection
from decimal import Decimal
from itertools import islice
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
import msgspec

_DEEPEST = 16  # of conversions, so that a schema that refers to itself ends
_COMBINING = ("anyOf", "oneOf", "allOf")
_TYPE_NAMES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}

Paths = dict[str, "Paths"]
"""The fields that are wanted of a value, each with those that are wanted of it. Empty: all of it."""


class Verdict(msgspec.Struct):
    converted: dict[str, Any] | None = None
    """The arguments to run with, unless they are right as they are."""
    problem: str | None = None


class _Parts(msgspec.Struct):
    properties: dict[str, Any]
    defaults: dict[str, Any]
    items: Any


class Validator:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._parts: dict[int, _Parts] = {}
        """By the `id` of a part of the root."""
        self._validator = jsonschema_rs.validator_for(root, retriever=_no_remote_schemas)

    def check(self, arguments: dict[str, Any], private: Collection[str]) -> Verdict:
        try:
            if self._validator.is_valid(arguments):
                return Verdict()
            arguments = dict(self._convert(arguments, self._root, 0))
            errors = list(islice(self._validator.iter_errors(arguments), 5))
        except ValueError as error:  # a program has passed something that is not JSON
            return Verdict(problem=str(error))
        if errors:
            return Verdict(problem="; ".join(_describe(_cause_of(error), private) for error in errors))
        return Verdict(converted=arguments)

    def with_defaults(self, value: Any, schema: Any, only: Paths) -> Any:
        """With the default of each property that is left out, at any depth."""
        if not isinstance(value, dict | list):
            return value
        parts = self._parts.get(id(schema))
        if parts is None:
            parts = self._parts[id(schema)] = self._parts_of(schema)
        if isinstance(value, list):
            return [self.with_defaults(item, parts.items, {}) for item in value] if parts.items else value
        filled = {}
        for name in only or value | parts.defaults:
            if name in value:
                filled[name] = self.with_defaults(value[name], parts.properties.get(name), only.get(name, {}))
            elif name in parts.defaults:
                filled[name] = parts.defaults[name]
        return filled

    def _parts_of(self, schema: Any) -> _Parts:
        forms = self._forms(schema, 0)
        parts = _Parts({}, {}, _items(forms))
        if not _only_object(forms):  # which of several choices applies is not known
            forms = self._forms(schema, 0, ("allOf",))
        for form in forms:
            for name, described in form.get("properties", {}).items():
                earlier = parts.properties.get(name)
                parts.properties[name] = {"allOf": [earlier, described]} if earlier else described
                for each in self._forms(described, 0):
                    if "default" in each:
                        parts.defaults.setdefault(name, each["default"])
        return parts

    def _convert(self, value: Any, schema: Any, depth: int) -> Any:
        forms = self._forms(schema, depth)
        if wanted := {name for form in forms for name in _types(form)}:
            value = _as_one_of(wanted, value)
        if isinstance(value, list) and (items := _items(forms)):
            return [self._convert(item, items, depth + 1) for item in value]
        if isinstance(value, dict) and (described := _only_object(forms)):
            properties = described["properties"]
            required = described.get("required", ())
            return {
                name: self._convert(item, properties.get(name), depth + 1)
                for name, item in value.items()
                # Models write null for an argument that they mean to leave out.
                if item is not None or name in required or self._takes_null(properties.get(name), depth)
            }
        return value

    def _forms(self, schema: Any, depth: int, through: tuple[str, ...] = _COMBINING) -> list[dict[str, Any]]:
        """The schema and its alternatives, with local references followed."""
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return []
        nested = [each for keyword in through for each in schema.get(keyword, ())]
        if "$ref" in schema:
            nested.append(self._target(schema["$ref"]))
        return [schema, *(form for each in nested for form in self._forms(each, depth + 4, through))]

    def _target(self, reference: str) -> Any:
        """None unless it is a pointer into the root."""
        start, *path = reference.split("/")
        target: Any = self._root if start == "#" else None
        try:
            for part in path:
                name = unquote(part).replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, ValueError, TypeError):
            return None
        return target

    def _takes_null(self, schema: Any, depth: int) -> bool:
        return any("null" in _types(form) for form in self._forms(schema, depth))


def _only_object(forms: list[dict[str, Any]]) -> dict[str, Any]:
    objects = [form for form in forms if "properties" in form]
    return objects[0] if len(objects) == 1 else {}


def _items(forms: list[dict[str, Any]]) -> Any:
    return next((form["items"] for form in forms if "items" in form), None)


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


def _cause_of(error: jsonschema_rs.ValidationError) -> jsonschema_rs.ValidationError:
    """An optional value is "this or null". That it fits neither tells the model less than why it is not this."""
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.AnyOf):
        causes = [first for first, *_ in error.kind.context if not _wants_null(first, error)]
        if len(causes) == 1:
            return _cause_of(causes[0])
    return error


def _wants_null(cause: jsonschema_rs.ValidationError, error: jsonschema_rs.ValidationError) -> bool:
    is_of_type = isinstance(cause.kind, jsonschema_rs.ValidationErrorKind.Type) and cause.kind.types == ["null"]
    return is_of_type and cause.instance_path == error.instance_path


def _describe(error: jsonschema_rs.ValidationError, private: Collection[str]) -> str:
    rule = error.schema_path[-1] if error.schema_path else "schema"
    if error.instance_path and error.instance_path[0] in private:
        return f"{error.instance_path[0]}: as a plugin set it, it breaks the rule {rule!r}"
    if private and not error.instance_path and rule not in ("required", "additionalProperties"):
        return f"as a plugin set them, they break the rule {rule!r}"  # the message would quote them all
    problem = error.message if len(error.message) < 300 else f"{error.message[:100]} … {error.message[-150:]}"
    path = ".".join(map(str, error.instance_path))
    return f"{path}: {problem}" if path else problem


def _no_remote_schemas(uri: str) -> Any:
    raise ValueError("a schema is never fetched; put it under $defs")


def _main(cpu_seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))  # this ends us even if the gateway has died
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    root, arguments, private = msgspec.json.decode(sys.stdin.buffer.readline())
    sys.stdout.buffer.write(msgspec.json.encode(Validator(root).check(arguments, private)))


if __name__ == "__main__":
    _main(int(sys.argv[1]))
