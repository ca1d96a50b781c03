"""Telling in advance whether checking some arguments against a schema is certain to be quick.

References can make the check exponential, and patterns far worse than linear. So this follows the schema through the
arguments, down every branch that a validator could take, and gives up after a fixed number of steps.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from gateway.common.heavy import weight

_MOST_STEPS = 1000
_MOST_WEIGHT = 500_000
_MOST_QUOTED = 20_000_000  # each step that fails may quote all of the arguments in its error
_CHARS_A_STEP = 4  # of text that a pattern reads
_CHOICES_A_STEP = 20
_SMALL_AND_LINEAR = jsonschema_rs.RegexOptions(size_limit=200_000)

_NOT_FOLLOWED = {"unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"}
_ON_THE_VALUE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_ON_ITEMS = {"items", "prefixItems", "additionalItems", "contains"}
_ON_DEPENDENTS = {"dependentSchemas", "dependencies"}

Step = tuple[Any, Any]
"""A schema, and the value that it is applied to."""


class _UnknownCostError(Exception):
    pass


def is_quick(root: dict[str, Any], arguments: dict[str, Any]) -> bool:
    if (size := weight(arguments, _MOST_WEIGHT)) > _MOST_WEIGHT:
        return False
    left = min(_MOST_STEPS, _MOST_QUOTED // (size + 1))
    steps: list[Step] = [(root, arguments)]
    try:
        for schema, value in steps:  # which grows as it is read
            if not isinstance(schema, dict):
                continue
            left -= _own_cost(root, schema, value)
            for step in _next_steps(root, schema, value):
                steps.append(step)
                if len(steps) > left:
                    return False
    except _UnknownCostError:
        return False
    return len(steps) <= left


def _own_cost(root: dict[str, Any], schema: dict[str, Any], value: Any) -> int:
    moves_references = schema is not root and ("$id" in schema or "id" in schema)
    if moves_references or not _NOT_FOLLOWED.isdisjoint(schema) or schema.get("format") == "regex":
        raise _UnknownCostError
    cost = 0
    if isinstance(choices := schema.get("enum"), list):
        cost += len(choices) // _CHOICES_A_STEP
    if isinstance(value, str) and "pattern" in schema:
        if not _is_linear(str(schema["pattern"])):
            raise _UnknownCostError
        cost += len(value) // _CHARS_A_STEP
    return cost


def _next_steps(root: dict[str, Any], schema: dict[str, Any], value: Any) -> Iterator[Step]:
    if "$ref" in schema:
        yield _target(root, schema["$ref"]), value
    for inner in _schemas(schema, _ON_THE_VALUE):
        yield inner, value
    if isinstance(value, list):
        for inner in _schemas(schema, _ON_ITEMS):
            yield from ((inner, item) for item in value)
    if isinstance(value, dict):
        yield from _steps_into_object(schema, value)


def _steps_into_object(schema: dict[str, Any], value: dict[str, Any]) -> Iterator[Step]:
    for keyword in _ON_DEPENDENTS & schema.keys():
        yield from ((inner, value) for inner in _mapping(schema, keyword).values())
    properties = _mapping(schema, "properties")
    by_pattern = _mapping(schema, "patternProperties")
    for name, item in value.items():
        yield properties.get(name, schema.get("additionalProperties")), item
        if "propertyNames" in schema:
            yield schema["propertyNames"], name
        for pattern, inner in by_pattern.items():
            yield {"pattern": pattern}, name
            yield inner, item


def _schemas(schema: dict[str, Any], keywords: set[str]) -> Iterator[Any]:
    for keyword in keywords & schema.keys():
        yield from schema[keyword] if isinstance(schema[keyword], list) else [schema[keyword]]


def _mapping(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    found = schema.get(keyword)
    return found if isinstance(found, dict) else {}


def _target(root: dict[str, Any], reference: Any) -> Any:
    """Only a plain pointer into the same schema is followed."""
    start, *path = str(reference).split("/")
    if start != "#":
        raise _UnknownCostError
    target: Any = root
    for part in path:
        name = unquote(part).replace("~1", "/").replace("~0", "~")
        if not isinstance(target, dict) or name not in target or (target is not root and "$id" in target):
            raise _UnknownCostError
        target = target[name]
    return target


@lru_cache(1024)
def _is_linear(pattern: str) -> bool:
    """False for one that looks around, refers back or is very large."""
    try:
        jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=_SMALL_AND_LINEAR)
    except ValueError:
        return False
    return True
