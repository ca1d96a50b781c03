"""Mending a server's answers before the SDK checks them. It refuses a whole list, or result, for one faulty part."""

from contextlib import suppress
from typing import Any

from mcp import types
from mcp.shared.inbound import find_invalid_x_mcp_header
from pydantic import TypeAdapter, ValidationError

from gateway.core.encoding import json_text, text_or_json

_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_ICONS = TypeAdapter(list[types.Icon])


class Lenience:
    """Middleware for the SDK's client."""

    def __init__(self) -> None:
        self.unreadable: dict[str, str] = {}
        """The tools that the latest list could not keep, each with the reason."""
        self._given: dict[str, dict[str, Any]] = {}

    async def __call__(self, message: Any, call_next: Any) -> dict[str, Any]:
        result: dict[str, Any] = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            if not message.params.get("cursor"):
                self.unreadable = {}
                self._given = {}
            return result | {"tools": [tool for tool in map(self._tool, result["tools"]) if tool]}
        if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
            return mended_result(result)
        return result

    def with_own_schemas(self, tool: types.Tool) -> types.Tool:
        """A tool of the latest list, with its schemas as they came."""
        given = self._given[tool.name]
        returns = given.get("outputSchema") if isinstance(given.get("outputSchema"), dict) else None
        return tool.model_copy(update={"input_schema": given.get("inputSchema") or {}, "output_schema": returns})

    def _tool(self, given: Any) -> dict[str, Any] | None:
        """Less its schemas, and any detail that is faulty."""
        if not isinstance(given, dict) or not isinstance(name := given.get("name"), str):
            self.unreadable[json_text(given)[:60]] = "it has no name"
            return None
        schema = given.get("inputSchema") or {}
        if problem := self._problem(name, schema):
            self.unreadable[name] = problem
            return None
        self._given[name] = given
        properties = schema.get("properties") or {}
        tool = {
            "name": name,
            "inputSchema": {
                "type": "object",
                "properties": {key: each for key, each in properties.items() if isinstance(each, dict)},
            },
        }
        tool |= {key: given[key] for key in ("title", "description") if isinstance(given.get(key), str)}
        if isinstance(hints := given.get("annotations"), dict):
            tool["annotations"] = {key: value for key, value in hints.items() if _is_hint(key, value)}
        if isinstance(given.get("_meta"), dict):
            tool["_meta"] = given["_meta"]
        if "icons" in given:
            with suppress(ValidationError):
                _ICONS.validate_python(given["icons"], by_name=False)
                tool["icons"] = given["icons"]
        return tool

    def _problem(self, name: str, schema: Any) -> str | None:
        if name in self._given:
            return "the server lists a second tool of this name"
        if not isinstance(schema, dict) or not isinstance(schema.get("properties") or {}, dict):
            return "its inputSchema, or the properties in it, is not an object"
        if schema.get("type", "object") != "object":
            return f"its inputSchema is of the type {schema['type']!r}, and arguments are an object"
        return find_invalid_x_mcp_header(schema)


def mended_result(result: dict[str, Any]) -> dict[str, Any]:
    """Of a call."""
    blocks = result.get("content") or []
    return result | {"content": [_block(each) for each in (blocks if isinstance(blocks, list) else [blocks])]}


def _is_hint(name: str, value: Any) -> bool:
    if name == "title":
        return isinstance(value, str)
    return "Hint" in name and isinstance(value, bool)


def _block(given: Any) -> Any:
    """What is no known block is passed on as text."""
    try:
        _BLOCK.validate_python(given, by_name=False)
    except ValidationError:
        return {"type": "text", "text": text_or_json(given)}
    return given if "type" in given else _BLOCK.validate_python(given).model_dump(by_alias=True, exclude_none=True)
