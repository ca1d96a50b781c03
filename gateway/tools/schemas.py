"""JSON Schemas as other people write them: in older drafts, in OpenAPI 3.0's dialect, with JavaScript's patterns."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

Schema = dict[str, Any]

_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames"),
    *("additionalProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_MAY_BE_NULL = ("const", "default")
_NAME_THE_DOCUMENT = ("$schema", "$id", "id", "$recursiveAnchor")
_BOUNDS = ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")
_PATTERN_PIECE = re.compile(r"\\[wdsWDS]-(?!\])|-\\[wdsWDS]|\\.", re.DOTALL)


def with_children(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy in which each schema directly inside has been changed. Data, such as a `default`, is left alone."""

    def each(value: Any) -> Any:
        return [change(item) for item in value] if isinstance(value, list) else change(value)

    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            changed[keyword] = each(value)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: each(inner) for name, inner in value.items()}
    return changed


def target_of(root: Any, reference: str) -> Any:
    """What a `$ref` points to. Raises `LookupError` unless that is in the same document."""
    start, *path = str(reference).split("/")
    if start != "#":
        raise LookupError(f"it refers to {reference!r}, and no other document is fetched")
    try:
        for part in path:
            name = unquote(part).replace("~1", "/").replace("~0", "~")
            root = root[int(name) if isinstance(root, list) else name]
    except (LookupError, ValueError, TypeError):
        raise LookupError(f"it refers to {reference!r}, which does not exist") from None
    return root


def readable(schema: Schema) -> Schema:
    """The schema itself if the validator can read it, and otherwise its modern form."""
    try:
        jsonschema_rs.validator_for(schema, retriever=_fetch_nothing)
    except (ValueError, jsonschema_rs.ReferencingError):
        return dict(modern(schema))
    return schema


def modern(schema: Any) -> Any:
    """The same rules in draft 2020-12."""
    return with_children(modern_keywords(schema), modern) if isinstance(schema, dict) else schema


def modern_keywords(given: Schema) -> Schema:
    """`modern` for one level, without the schemas inside."""
    schema = {name: value for name, value in given.items() if value is not None or name in _MAY_BE_NULL}
    for keyword in _NAME_THE_DOCUMENT:
        schema.pop(keyword, None)
    if schema.pop("$recursiveRef", None):  # it points to the root of a schema that we cannot tell any more
        return {}
    _mend_bounds(schema)
    _mend_required(schema)
    _mend_patterns(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        schema["items"] = schema.pop("additionalItems", {})
    if schema.get("type") == "any":
        del schema["type"]
    if not isinstance(schema.get("examples", []), list):
        del schema["examples"]
    return _or_null(schema) if schema.pop("nullable", None) is True else schema


def _mend_bounds(schema: Schema) -> None:
    """Draft 4 makes a bound exclusive with a flag beside it. Some generators put a bound in quotes."""
    for keyword in _BOUNDS:
        if isinstance(text := schema.get(keyword), str) and _NUMBER.fullmatch(text):
            schema[keyword] = float(text) if "." in text else int(text)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _mend_required(schema: Schema) -> None:
    """Draft 3 says `required: true` in the property itself."""
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if schema.get("properties") == []:  # how PHP writes an empty object
        schema["properties"] = {}
    properties = schema.get("properties")
    required = schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        flagged = [name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True]
        if required or flagged:
            schema["required"] = list(dict.fromkeys([*map(str, required), *flagged]))


def _mend_patterns(schema: Schema) -> None:
    """A pattern that cannot be read is dropped, which leaves that check to whoever runs the tool."""
    if isinstance(schema.get("pattern"), str) and (pattern := _readable_pattern(schema.pop("pattern"))):
        schema["pattern"] = pattern
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        schema["patternProperties"] = mended = {_readable_pattern(name): each for name, each in by_pattern.items()}
        if mended.pop(None, None) is not None:
            schema.pop("additionalProperties", None)


@lru_cache(1024)
def _readable_pattern(pattern: str) -> str | None:
    """JavaScript takes the hyphen of `[\\w-.]` for a character. Other engines take it for a broken range."""
    escaped = _PATTERN_PIECE.sub(lambda piece: piece[0].replace("-", r"\-") if len(piece[0]) > 2 else piece[0], pattern)
    for candidate in (pattern, escaped):
        try:
            jsonschema_rs.validator_for({"pattern": candidate})
        except ValueError:
            continue
        return candidate
    return None


def _or_null(schema: Schema) -> Schema:
    if not schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf", "const")):
        about = {"description": schema.pop("description")} if "description" in schema else {}
        return about | {"anyOf": [schema, {"type": "null"}]}
    if isinstance(kind := schema.get("type"), str) and kind != "null":
        schema["type"] = [kind, "null"]
    if isinstance(choices := schema.get("enum"), list) and None not in choices:
        schema["enum"] = [*choices, None]
    return schema


def _fetch_nothing(uri: str) -> Any:
    raise ValueError("a schema is never fetched")
