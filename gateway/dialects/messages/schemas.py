"""JSON Schemas, in the forms that the Messages API takes."""

from typing import Any

from gateway.core.encoding import json_text
from gateway.dialects.cures import without

_ENFORCED = (
    *("type", "enum", "const", "title", "description", "default", "pattern", "required", "additionalProperties"),
    *("$ref", "items", "anyOf", "allOf", "properties", "$defs", "definitions"),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_SAYS_NOTHING = ("$schema", "$id", "$comment", "discriminator")


def as_plain_object(schema: dict[str, Any]) -> dict[str, Any]:
    """The API takes only a plain object at the top, so the properties of any alternatives are listed together."""
    combinators = ("anyOf", "oneOf", "allOf")
    properties: dict[str, Any] = {}
    options = [schema]
    for name in combinators:
        if isinstance(schema.get(name), list):
            options += schema[name]
    for option in options:
        if isinstance(option, dict) and isinstance(option.get("properties"), dict):
            properties |= {name: value for name, value in option["properties"].items() if name not in properties}
    return without(schema, *combinators) | {"type": "object", "properties": properties}


def enforceable(schema: Any) -> Any:
    """To enforce a schema, the API needs every object closed. What it cannot enforce goes in the description."""
    if isinstance(schema, list):
        return list(map(enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    if "oneOf" in schema and "anyOf" not in schema:
        schema = without(schema, "oneOf") | {"anyOf": schema["oneOf"]}
    changed = {name: value for name, value in schema.items() if name in _ENFORCED}
    if schema.get("format") in _FORMATS:
        changed["format"] = schema["format"]
    if rest := without(schema, *changed, *_SAYS_NOTHING):
        in_words = ", ".join(f"{name}: {json_text(value)}" for name, value in rest.items())
        changed["description"] = f"{schema.get('description', '')} ({in_words})".lstrip()
    if schema.get("type") == "object" or "properties" in schema:
        changed["additionalProperties"] = False
    for name in schema.keys() & {"items", "anyOf", "allOf"}:
        changed[name] = enforceable(schema[name])
    for name in schema.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(schema[name], dict):
            changed[name] = {key: enforceable(value) for key, value in schema[name].items()}
    return changed
