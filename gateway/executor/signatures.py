"""A tool as a line of Python, such as `tools.stock(sku: str) -> {"units": int}`, for a model that writes code."""

import json
import keyword
from collections.abc import Mapping
from typing import Any

from gateway.tools.schemas import target_of
from gateway.toolspec import Tool

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_UNQUOTED = str.maketrans("", "", "\"' ")
_RESULT_CHARS = 700
_DEEPEST = 5
_MOST_CHOICES = 6
_MOST_PARTS = 500  # looked at for one shape, since references can multiply


def signature(tool: Tool) -> str:
    required = tool.parameters.get("required") or ()
    types = {
        name: f"{_Shapes(tool.parameters).of(schema, 0)}{'' if name in required else ' = ...'}"
        for name, schema in tool.parameters.get("properties", {}).items()
    }
    if all(map(_is_python_name, [tool.name, *types])) and tool.name not in ("call", "gather"):
        call = f"tools.{tool.name}({', '.join(f'{name}: {kind}' for name, kind in types.items())})"
    else:
        call = f'tools.call("{tool.name}", {{...}})'
    return f"{call} -> {_shape_of_result(tool)}"


def result_shape(tool: Tool) -> str:
    """In fewer tokens, such as `{path,size:int}`: with no quotes or spaces, and no type for a string."""
    return _shape_of_result(tool).replace(": str,", ",").replace(": str}", "}").translate(_UNQUOTED)


def _shape_of_result(tool: Tool) -> str:
    shapes = (_Shapes(tool.returns or {}).of(tool.returns, depth) for depth in range(_DEEPEST, -1, -1))
    return next((shape for shape in shapes if len(shape) <= _RESULT_CHARS), "Any")


def _is_python_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _key(name: str, schema: Mapping[str, Any]) -> str:
    """A field that may be absent ends in `?`. Many schemas of results require nothing, which says nothing of that."""
    required = schema.get("required")
    return json.dumps(name, ensure_ascii=False) + ("?" if required and name not in required else "")


class _Shapes:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._left = _MOST_PARTS

    def of(self, schema: Any, depth: int) -> str:
        """Objects are spelt out to `depth` levels."""
        self._left -= 1
        if not isinstance(schema, Mapping) or self._left < 0:
            return "Any"
        try:
            return self._of(schema, depth)
        except (LookupError, TypeError, AttributeError, RecursionError):  # nothing has checked a schema of results
            return "Any"

    def _of(self, schema: Mapping[str, Any], depth: int) -> str:
        if "$ref" in schema:
            return self.of(target_of(self._root, schema["$ref"]), depth)
        if 0 < len(schema.get("enum", ())) <= _MOST_CHOICES:
            return " | ".join(map(repr, schema["enum"]))
        if "allOf" in schema:
            return " & ".join(self.of(each, depth) for each in schema["allOf"])
        if "properties" not in schema and (choices := schema.get("anyOf") or schema.get("oneOf")):
            return " | ".join(dict.fromkeys(self.of(each, depth) for each in choices))
        kinds = schema.get("type", "object" if "properties" in schema else "any")
        return " | ".join(self._of_kind(kind, schema, depth) for kind in ([kinds] if isinstance(kinds, str) else kinds))

    def _of_kind(self, kind: str, schema: Mapping[str, Any], depth: int) -> str:
        if kind == "array":
            return f"list[{self.of(schema.get('items'), depth)}]"
        if kind != "object":
            return _TYPES.get(kind, "Any")
        if not depth:
            return "dict"
        if fields := schema.get("properties"):
            shown = (f"{_key(name, schema)}: {self.of(fields[name], depth - 1)}" for name in fields)
            return f"{{{', '.join(shown)}}}"
        return f"dict[str, {self.of(schema.get('additionalProperties'), depth - 1)}]"
