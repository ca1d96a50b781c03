"""Python types as JSON Schemas: msgspec's, plus the docstring of each field."""

import ast
import inspect
import re
from itertools import pairwise
from typing import Any

import msgspec

from gateway.api.key_admin import KeyChange, KeyView, NewKey
from gateway.cache.stats import CacheStats, ToolStats
from gateway.cache.store import CacheBounds
from gateway.config import KeySettings

Json = dict[str, Any]

REFERENCE = "#/components/schemas/"

_BORROWED: dict[type, tuple[type, ...]] = {
    NewKey: (KeySettings,),
    KeyChange: (KeySettings,),
    KeyView: (KeySettings,),
    CacheStats: (ToolStats, CacheBounds),
}
"""Classes with fields that were written in a class outside their `__mro__`. A TypedDict's has none of its bases."""


class Schemas:
    """msgspec names types only when it has seen them all, so `of` returns a dict that `components` fills in."""

    def __init__(self) -> None:
        self._asked: list[tuple[Any, Json]] = []

    def of(self, kind: Any) -> Json:
        """`kind` is a type, a tuple of alternatives, or already a schema."""
        if isinstance(kind, dict):
            return kind
        if isinstance(kind, tuple):
            return {"anyOf": [self.of(each) for each in kind]}
        self._asked.append((kind, {}))
        return self._asked[-1][1]

    def components(self) -> dict[str, Json]:
        kinds = [kind for kind, _ in self._asked]
        classes: list[type] = []
        _gather(msgspec.inspect.multi_type_info(kinds), classes)
        schemas, components = msgspec.json.schema_components([*kinds, *classes], ref_template=REFERENCE + "{name}")
        for (_, blank), schema in zip(self._asked, schemas, strict=False):
            blank.update(schema)
        for cls, reference in zip(classes, schemas[len(kinds) :], strict=True):
            _document(components[reference["$ref"].removeprefix(REFERENCE)], cls)
        return dict(sorted(components.items()))


def prose(docstring: str | None) -> str:
    """A docstring with each paragraph on one line."""
    return re.sub(r"(?<!\n)\n(?!\n)", " ", inspect.cleandoc(docstring or ""))


def _gather(node: Any, classes: list[type]) -> None:
    """Add every class with fields that is in a tree of `msgspec.inspect`."""
    if isinstance(node, msgspec.inspect.StructType | msgspec.inspect.DataclassType | msgspec.inspect.TypedDictType):
        if node.cls not in classes:
            classes.append(node.cls)
            _gather(node.fields, classes)
    elif isinstance(node, tuple | msgspec.Struct):
        for child in node if isinstance(node, tuple) else msgspec.structs.astuple(node):
            _gather(child, classes)


def _document(schema: Json, cls: type) -> None:
    if "description" in schema:
        schema["description"] = prose(schema["description"])
    if issubclass(cls, msgspec.Struct) and (tag := cls.__struct_config__.tag_field):
        schema["properties"][tag]["description"] = "Says which kind of object this is."
    for base in (*cls.__mro__, *_BORROWED.get(cls, ())):
        if base.__module__.partition(".")[0] in ("gateway", "retrieval"):
            for name, docstring in _field_docstrings(base).items():
                schema["properties"].get(name, {}).setdefault("description", prose(docstring))


def _field_docstrings(cls: type) -> dict[str, str]:
    """Python keeps no docstring of an attribute, so they are read from the source."""
    definition = ast.parse(inspect.getsource(cls)).body[0]
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                found[name] = docstring
    return found
