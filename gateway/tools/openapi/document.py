"""Reading an OpenAPI document. What is wrong with it, or with a part of it, raises `UnusableApiError`."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from gateway.tools.schemas import target_of

Node = dict[str, Any]

_ABOUT_A_PATH = ("summary", "description", "servers", "parameters")
_PROSE = ("summary", "description")
_MOST_HOPS = 20
_TAG = "tag:yaml.org,2002:"


class UnusableApiError(Exception):
    pass


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """OpenAPI's YAML is version 1.2, in which `NO`, `on`, `12:30` and a date are text."""

    yaml_implicit_resolvers: dict[str, Any] = {}


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?(\d+\.\d*|\.\d+|[1-9]\d*(?=[eE]))([eE][-+]?\d+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)


class ApiDocument:
    def __init__(self, content: bytes) -> None:
        root = parsed(content)
        self.root: Node = root if isinstance(root, dict) else {}
        self.unread: dict[str, str] = {}
        """Why a file that it refers to is missing, by the pointer to where that would be."""
        self.is_swagger = str(self.root.get("swagger")).startswith("2")
        if not (self.is_swagger or str(self.root.get("openapi")).startswith("3.")):
            raise UnusableApiError(
                "it is not an OpenAPI document: it has no `openapi: 3.…` or `swagger: 2.0` at its top"
            )
        if not isinstance(self.root.get("paths") or {}, dict):
            raise UnusableApiError("its `paths` is not an object")

    @property
    def server(self) -> str:
        """The first server's URL, which may be relative."""
        if self.is_swagger:
            return _server_of_swagger(self.root)
        try:
            [server, *_] = self.root.get("servers") or [{"url": "/"}]
            return server_url(server)
        except (LookupError, TypeError):
            raise UnusableApiError("its first server has no URL, or a variable with no default. Set base_url") from None

    def paths(self) -> Iterator[tuple[str, Any]]:
        for path, item in self.resolved(self.root.get("paths")).items():
            if not path.startswith("x-"):
                yield path, item

    def parameters(self, holder: Node) -> list[Any]:
        """Those that a path or an operation lists. Some documents refer to a whole list."""
        listed = holder.get("parameters") or []
        if isinstance(listed, dict) and "$ref" in listed:
            listed = self.target(listed["$ref"])
        if not isinstance(listed, list):
            raise UnusableApiError("its `parameters` is not a list")
        return listed

    def target(self, reference: str) -> Any:
        if problem := self.unread.get("/".join(str(reference).split("/")[:4])):
            raise UnusableApiError(problem)
        try:
            return target_of(self.root, reference)
        except LookupError as error:
            raise UnusableApiError(str(error)) from None

    def with_texts(self, node: Node) -> Node:
        """Some documents refer to their prose too. It only informs, so what cannot be read is left out."""
        for name in _PROSE:
            given = node.get(name)
            if isinstance(given, dict) and "$ref" in given:
                try:
                    text = self.target(given["$ref"])
                except UnusableApiError:
                    text = ""
                node = node | {name: text if isinstance(text, str) else ""}
        return node

    def resolved(self, node: Any) -> Node:
        """The object itself, where this is a reference to one. Fields beside a reference win, and parameters add up."""
        for _ in range(_MOST_HOPS):
            if not isinstance(node, dict):
                return {}
            if "$ref" not in node:
                return self.with_texts(node)
            target = self.target(node["$ref"])
            if isinstance(target, bool):  # the shortest of schemas
                target = {}
            if not isinstance(target, dict):
                raise UnusableApiError(f"it refers to {node['$ref']!r}, which is not an object")
            beside = {name: value for name, value in node.items() if name != "$ref"}
            if "parameters" in beside:
                beside["parameters"] = self.parameters(target) + self.parameters(beside)
            node = target | beside
        raise UnusableApiError("its references go round in a circle")


def methods_of(item: Node) -> list[str]:
    """Whatever a path has that could be an operation, so that none is passed over in silence."""
    return [name for name in item if name not in _ABOUT_A_PATH and not name.startswith("x-")]


def server_url(server: Node) -> str:
    """With the defaults of its variables. It may be relative."""
    return re.sub(r"\{(.*?)\}", lambda name: str(server["variables"][name[1]]["default"]), server["url"])


def _server_of_swagger(root: Node) -> str:
    path = str(root.get("basePath") or "/")
    if not root.get("host"):
        return path
    schemes = root.get("schemes") or ["https"]
    return f"{'https' if 'https' in schemes else 'http'}://{root['host']}{path}"


def parsed(content: bytes) -> Any:
    content = content.removeprefix(b"\xef\xbb\xbf")
    try:
        if content.lstrip().startswith(b"{"):
            return msgspec.json.decode(content)
        return msgspec.to_builtins(yaml.load(content, _Loader), str_keys=True)
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise UnusableApiError(f"it is not JSON or YAML in UTF-8: {' '.join(str(error).split())[:300]}") from None
