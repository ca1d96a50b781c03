"""A provider may still refuse the schema of one tool from an MCP server or an API. It then gets that one as text."""

import re
from typing import Any

import msgspec

from gateway.core.encoding import json_text
from gateway.dialects.cures import Body, Cure, Remedy


def _as_text(tool: Any, name: str) -> Any:
    entry = msgspec.json.decode(tool) if isinstance(tool, msgspec.Raw) else tool
    function = entry.get("function", entry)
    if function.get("name") != name:
        return tool
    schema = function.get("parameters") or {}
    loose = {
        "type": "object",
        "description": f"The arguments follow this JSON Schema: {json_text(schema)}",
        "properties": {argument: {} for argument in schema.get("properties", {})},
    }
    loosened = function | {"parameters": loose}
    return entry | {"function": loosened} if "function" in entry else loosened


def _loosen(refusal: re.Match[str]) -> Cure:
    name = refusal[1]

    def apply(body: Body) -> Body:
        return body | {"tools": [_as_text(tool, name) for tool in body["tools"]]} if "tools" in body else body

    return Cure(f"sending the schema of {name} as text", apply)


REFUSED_SCHEMA = Remedy(r"invalid schema for (?:function|tool) \W{0,2}([\w-]+__[\w-]+)", _loosen)
