"""A document's schemas as those of a tool's arguments, which carry their own definitions."""

import re
from collections.abc import Iterator
from typing import Any

from gateway.tools.openapi.document import ApiDocument, Node
from gateway.tools.schemas import Schema, modern_keywords, with_children

_FOR_PEOPLE = ("example", "examples", "externalDocs", "xml", "title", "discriminator", "readOnly", "writeOnly")
_NOT_IN_NAMES = re.compile(r"[^\w.-]+", re.ASCII)
_DEEPEST = 6


def file_path(about: str = "") -> Schema:
    return {"type": "string", "description": f"The path of a file in the workspace. {about}".strip()}


def is_binary(schema: Node) -> bool:
    is_raw = schema.get("contentMediaType") not in (None, "application/json") and "contentEncoding" not in schema
    return schema.get("format") == "binary" or is_raw


class Inputs:
    """Each definition is converted once, and shared by the tools that use it."""

    def __init__(self, document: ApiDocument, taken: set[str], *, with_files: bool) -> None:
        """`with_files` is for multipart bodies, where a binary field is given as a path.

        `taken` holds the names of definitions. One tool can have some of each kind, so both kinds share it.
        """
        self._document = document
        self._with_files = with_files
        self._names: dict[str, str] = {}  # by reference
        self._taken = taken
        self._converted: dict[str, tuple[Any, list[str]]] = {}  # by reference, each with those that it holds

    def convert(self, given: Any, references: list[str]) -> Any:
        """The references that it holds are added to `references`."""
        if not isinstance(given, dict):
            return given
        given = self._document.with_texts(given)
        if self._with_files and is_binary(given):
            return file_path(given.get("description") or "")
        schema = {name: value for name, value in given.items() if name not in _FOR_PEOPLE and name[:2] != "x-"}
        if given.get("format") == "int-or-string" or given.get("x-kubernetes-int-or-string") is True:
            schema["type"] = ["integer", "string"]
        if given.get("x-nullable") is True:  # Swagger's way to say it
            schema["nullable"] = True
        schema = modern_keywords(self._writable(schema))
        if "oneOf" in schema and "anyOf" not in schema:  # they often overlap, and the API tells them apart by a field
            schema["anyOf"] = schema.pop("oneOf")
        schema = with_children(schema, lambda inner: self.convert(inner, references))
        if "$ref" in schema:
            references.append(schema["$ref"])
            schema["$ref"] = f"#/$defs/{self._name_of(schema['$ref'])}"
        return schema

    def definitions(self, references: list[str]) -> dict[str, Any]:
        """All that these references lead to."""
        found = {}
        waiting = list(references)
        for reference in waiting:  # which grows as it is read
            name = self._name_of(reference)
            if name not in found:
                if reference not in self._converted:
                    held: list[str] = []
                    self._converted[reference] = self.convert(self._document.target(reference), held), held
                found[name], held = self._converted[reference]
                waiting += held
        return found

    def forms(self, schema: Any, keywords: tuple[str, ...], depth: int = 0) -> Iterator[Node]:
        """The schema, and those that it is made of by these keywords."""
        if depth < _DEEPEST:
            resolved = self._document.resolved(schema)
            yield resolved
            for keyword in keywords:
                parts = resolved.get(keyword) or []
                for part in parts if isinstance(parts, list) else [parts]:
                    yield from self.forms(part, keywords, depth + 1)

    def _writable(self, schema: Schema) -> Schema:
        """Less the properties that only the server sets. One part of `allOf` may require what another declares."""
        if schema.keys().isdisjoint(("properties", "allOf")):
            return schema
        read_only = {
            name
            for form in self.forms(schema, ("allOf",))
            for name, field in (form.get("properties") or {}).items()
            if any(each.get("readOnly") is True for each in self.forms(field, ("allOf",)))
        }
        return self._without(schema, read_only) if read_only else schema

    def _without(self, schema: Schema, names: set[str]) -> Schema:
        schema = dict(schema)
        if isinstance(schema.get("properties"), dict):
            schema["properties"] = {name: each for name, each in schema["properties"].items() if name not in names}
        if isinstance(schema.get("required"), list):
            schema["required"] = [name for name in schema["required"] if name not in names]
        if "allOf" in schema:
            schema["allOf"] = [self._without(part, names) for part in schema["allOf"]]
        return schema

    def _name_of(self, reference: str) -> str:
        if reference not in self._names:
            name = _NOT_IN_NAMES.sub("_", str(reference).rpartition("/")[2]) + ("Form" if self._with_files else "")
            while name in self._taken:
                name = f"{name}_{len(self._names)}"
            self._names[reference] = name
            self._taken.add(name)
        return self._names[reference]
