"""A tool's description and schema, in a form that every provider accepts. One that they refuse fails the whole request.

This form may allow more than the tool's own schema, which is the one that arguments are checked against.
"""

import hashlib
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

import msgspec

from gateway.tools.schemas import Schema, modern_keywords, target_of, with_children

DESCRIPTION_CHARS = 1024
"""Azure's limit."""
SCHEMA_CHARS = 24_000
"""Past this, the definitions that are furthest from the top are only named."""

_LEGAL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # of an argument, for Anthropic
_ILLEGAL = re.compile(r"[^A-Za-z0-9_.-]+")
_ALTERNATIVES = ("anyOf", "oneOf")
_NOT_AT_THE_TOP = ("$ref", "allOf", *_ALTERNATIVES, "not", "enum", "const", "if", "then", "else")
_RULES = ("additionalProperties", "default", "minimum", "minLength", "maxLength", "maxItems")
_DEEPEST = 8  # of alternatives within alternatives at the top


class PortableSchema:
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._root = msgspec.to_builtins(dict(parameters))
        self._names: dict[str, str] = {}  # of the definitions, by reference
        self._waiting: deque[str] = deque()
        self.real_names: dict[str, str] = {}
        """Of the arguments that the model knows by another name."""
        self.schema: Schema = self._with_legal_names(self._plain(self._one_object(self._root, 0)))
        if definitions := self._definitions():
            self.schema["$defs"] = definitions

    def function(self, name: str, description: str) -> dict[str, Any]:
        """The end of a long description moves into the schema, where no provider limits it."""
        schema = self.schema
        encoded = description.encode("utf-16-le", "replace")
        if len(encoded) > 2 * DESCRIPTION_CHARS:
            fits = encoded[: 2 * DESCRIPTION_CHARS - 2].decode("utf-16-le", "ignore")
            end = fits.rfind(" ", len(fits) // 2) + 1 or len(fits)
            rest = f"…{description[end:]}\n\n{schema.get('description', '')}".strip()
            description = f"{fits[:end]}…"
            schema = schema | {"description": rest}
        return {"name": name, "description": description, "parameters": schema}

    def _one_object(self, given: Any, depth: int) -> Schema:
        """The top must be a plain object, so it lists the properties of all its parts and alternatives."""
        if not isinstance(given, dict) or depth > _DEEPEST:
            return {"type": "object", "properties": {}}
        schema = modern_keywords(given)
        parts = [self._one_object(part, depth + 1) for part in schema.get("allOf", ())]
        if "$ref" in schema:
            parts.append(self._one_object(self._target(schema["$ref"]), depth + 1))
        choices = [self._one_object(each, depth + 1) for keyword in _ALTERNATIVES for each in schema.get(keyword, ())]

        forms: dict[str, list[Any]] = {}
        for each in (schema, *parts, *choices):
            for name, form in each.get("properties", {}).items():
                if form not in forms.setdefault(name, []):
                    forms[name].append(form)
        merged = {name: value for name, value in schema.items() if name not in _NOT_AT_THE_TOP}
        merged["type"] = "object"
        merged["properties"] = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}

        required = [name for each in (schema, *parts) for name in each.get("required", ())]
        needs = [choice.get("required", []) for choice in choices]
        required += [name for name in next(iter(needs), ()) if all(name in each for each in needs)]
        if required:
            merged["required"] = list(dict.fromkeys(required))
        if any(set(each) - set(required) for each in needs):
            sets = " or ".join(dict.fromkeys(f"({', '.join(each)})" for each in needs))
            merged["description"] = f"{merged.get('description', '')} Give one of these sets: {sets}.".strip()
        return merged

    def _plain(self, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        schema = modern_keywords(given)
        for keyword in ("$defs", "definitions"):
            schema.pop(keyword, None)
        schema = with_children(schema, self._plain)
        if "$ref" in schema:
            schema["$ref"] = f"#/$defs/{self._name_of(schema['$ref'])}"
        if isinstance(properties := schema.get("properties"), dict):
            allowed = {name: each for name, each in properties.items() if each is not False}
            schema["properties"] = {name: {} if each is True else each for name, each in allowed.items()}
        kinds = schema.get("type", [])
        if "array" in (kinds if isinstance(kinds, list) else [kinds]) and not isinstance(schema.get("items"), dict):
            schema["items"] = {}
        return schema

    def _name_of(self, reference: str) -> str:
        if reference not in self._names:
            name = _ILLEGAL.sub("_", reference.rpartition("/")[2])
            self._names[reference] = f"{name}_{len(self._names)}" if name in self._names.values() else name
            self._waiting.append(reference)
        return self._names[reference]

    def _definitions(self) -> dict[str, Any]:
        definitions: dict[str, Any] = {}
        room = SCHEMA_CHARS - len(msgspec.json.encode(self.schema))
        while self._waiting:
            reference = self._waiting.popleft()
            name = self._names[reference]
            target = self._target(reference)
            size = len(msgspec.json.encode(target))
            if size <= room or not definitions:
                definitions[name] = self._plain(target)
                room -= size
            else:
                definitions[name] = {"description": f"A {name}. There is no room here for its fields."}
        return definitions

    def _target(self, reference: str) -> Schema:
        try:
            target = target_of(self._root, reference)
        except LookupError:  # an anchor, which only the validator follows
            return {}
        return target if isinstance(target, dict) else {}

    def _with_legal_names(self, schema: Schema) -> Schema:
        names = {}
        for name in schema["properties"]:
            if not _LEGAL_NAME.fullmatch(name):
                legal = _ILLEGAL.sub("_", name).strip("_")
                if not _LEGAL_NAME.fullmatch(legal) or legal in schema["properties"] or legal in self.real_names:
                    legal = f"{legal[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
                names[name] = legal
                self.real_names[legal] = name
        schema["properties"] = {names.get(name, name): each for name, each in schema["properties"].items()}
        if "required" in schema:
            schema["required"] = [names.get(name, name) for name in schema["required"]]
        return schema


def without_rules(schema: Schema) -> Schema:
    """Less the keywords that a model seldom breaks. They cost tokens on every step, and an error teaches them too."""
    kept = {name: value for name, value in schema.items() if name not in _RULES and value != []}
    if isinstance(schema.get("additionalProperties"), dict):
        kept["additionalProperties"] = schema["additionalProperties"]
    shorter: Schema = with_children(kept, lambda child: without_rules(child) if isinstance(child, dict) else child)
    return shorter
