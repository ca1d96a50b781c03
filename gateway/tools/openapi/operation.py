"""One operation of a document: which arguments it takes, and where each goes in the request."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from gateway.common.redaction import is_secret_argument
from gateway.tools.files.media import bare_type
from gateway.tools.headers import is_header
from gateway.tools.http_request.tool import RESERVED_HEADERS
from gateway.tools.openapi import styles
from gateway.tools.openapi.document import ApiDocument, Node, UnusableApiError
from gateway.tools.openapi.inputs import Inputs, file_path, is_binary
from gateway.tools.schemas import Schema

BODY = "body"
VARIABLE = re.compile(r"\{([^{}/]+)\}")

BodyKind = Literal["json", "form", "multipart", "text", "file"]

_BODY_KINDS: dict[BodyKind, str] = {  # in the order that we prefer
    "json": r"application/json|.*[+/]json|\*/\*",
    "form": r"application/x-www-form-urlencoded",
    "multipart": r"multipart/form-data",
    "text": r"text/.*|.*[+/](xml|yaml|sdp|graphql|x-ndjson)",
    "file": r"(?!multipart/).*",
}
_NEVER_ARGUMENTS = {"accept", "content-type", "authorization", "cookie", *RESERVED_HEADERS}
_NEVER_OPTIONAL_ARGUMENTS = re.compile(
    r"forwarded|-ip$|^via$|^origin$|^proxy-|^x-(original|rewrite)-"
    r"|impersonat|behalf|\bsudo\b|\b(run|act|acting)-as\b|caller|\buser(-?(id|name|email))?$"
)
"""With these, a model could speak for somebody else."""
JSON_PATCH = "application/json-patch+json"
_BEST_FOR_AN_OBJECT = ("application/json", "application/strategic-merge-patch+json", "application/merge-patch+json")
"""The second is Kubernetes' own. Unlike the third, it keeps the items of a list that the patch does not name."""
_JSON_PATCH_SCHEMA = {
    "type": "array",
    "description": "A JSON Patch",
    "items": {"type": "object", "required": ["op", "path"]},
}
_LONGEST_TITLE = 60
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_COMBINED = ("allOf", "anyOf", "oneOf")


@dataclass(frozen=True)
class Parameter:
    name: str
    place: str
    style: str
    explode: bool
    as_json: bool = False
    allows_reserved: bool = False


@dataclass(frozen=True)
class Body:
    kind: BodyKind
    media_type: str
    encodings: dict[str, Node]
    """How single fields of a form are written."""
    file_fields: frozenset[str]
    takes_json_patch: bool = False
    """A list goes as that, and anything else as `media_type`."""


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    title: str | None
    description: str
    parameters: dict[str, Parameter]
    """By the name of the argument."""
    body: Body | None
    schema: Schema
    returns: Schema | None


class OperationReader:
    def __init__(self, document: ApiDocument, configured_headers: Collection[str]) -> None:
        self._document = document
        self._configured = {name.lower() for name in configured_headers}
        names: set[str] = set()
        self._inputs = Inputs(document, names, with_files=False)
        self._form_inputs = Inputs(document, names, with_files=True)

    def read(self, method: str, path: str, node: Node, shared_parameters: list[Any]) -> Operation:
        if method not in _METHODS:
            raise UnusableApiError(f"{method} is not a method that is sent")
        if not path.startswith("/"):
            raise UnusableApiError("its path does not begin with /")
        parameters: dict[str, Parameter] = {}
        properties: dict[str, Any] = {}
        required: list[str] = []
        references: list[str] = []
        request_body = self._document.resolved(node.get("requestBody"))
        content = self._document.resolved(request_body.get("content"))
        has_body = bool(content) and method != "HEAD"
        if not content and (request_body.get("required") or "schema" in request_body):
            raise UnusableApiError("its request body has no `content`")

        for given in self._parameters(path, shared_parameters + self._document.parameters(node)):
            name = given["name"]
            while name in properties or (has_body and name == BODY):
                name = f"{name}_{given['in']}"
            parameters[name] = _parameter(given)
            [media, *_] = (given.get("content") or {"": given}).values()
            properties[name] = _described(self._inputs.convert(media.get("schema", {}), references), given)
            if given.get("required") or given["in"] == "path":
                required.append(name)

        body = None
        definitions = self._inputs.definitions(references)
        if has_body:
            body, body_schema, body_definitions = self._body(method, content)
            properties[BODY] = _described(body_schema, request_body)
            definitions |= body_definitions
            if request_body.get("required"):
                required.append(BODY)

        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        if definitions:
            schema["$defs"] = definitions
        description = _description(method, path, node)
        return Operation(method, path, _title(node), description, parameters, body, schema, self._returns(node))

    def _parameters(self, path: str, listed: list[Any]) -> list[Node]:
        """Those that the model gives: all of the path and the query, and the headers that are safe to give."""
        declared = {(each["in"], each["name"]): each for each in map(self._document.resolved, listed)}
        variables = dict.fromkeys(VARIABLE.findall(path))
        chosen = [
            declared.get(("path", name), {"name": name, "in": "path", "schema": {"type": "string"}})
            for name in variables
        ]
        is_any_undeclared = any(("path", name) not in declared for name in variables)
        for (place, name), each in declared.items():
            if place == "query":
                chosen.append(each)
            elif place == "path":
                if name not in variables and not is_any_undeclared:  # or it is that one, spelt another way
                    raise UnusableApiError(f"its path has no {{{name}}} for the path parameter of that name")
            elif place not in ("header", "cookie"):
                raise UnusableApiError(f"its parameter {name!r} is in {place!r}, where none can be written")
            elif not each.get("required"):
                if place == "header" and self._may_be_given(name):
                    chosen.append(each)
            elif place == "cookie":
                if "cookie" not in self._configured:
                    raise UnusableApiError(f"it needs the cookie parameter {name!r}, which no configured header gives")
            elif not is_header(name, ""):
                raise UnusableApiError(f"it needs the header {name!r}, which is no legal name")
            elif name.lower() not in self._configured | _NEVER_ARGUMENTS:
                chosen.append(each)
        return chosen

    def _may_be_given(self, header: str) -> bool:
        name = header.lower()
        is_ours = name in self._configured | _NEVER_ARGUMENTS
        is_unsafe = is_secret_argument(name) or _NEVER_OPTIONAL_ARGUMENTS.search(name.replace("_", "-"))
        return is_header(header, "") and not (is_ours or is_unsafe)

    def _body(self, method: str, content: Node) -> tuple[Body, Any, dict[str, Any]]:
        """With its schema, and the definitions that this needs."""
        names = sorted(content, key=_rank)
        offered = ((kind, name) for kind, pattern in _BODY_KINDS.items() for name in names if _is(name, pattern))
        kind, media_type = next(offered, (None, ""))
        if kind is None:
            raise UnusableApiError(f"its body is {', '.join(content)}, which cannot be written")
        media = self._document.resolved(content[media_type])
        schema = self._document.resolved(media.get("schema"))
        if kind != "multipart" and is_binary(schema):
            kind = "file"
        if "*" in media_type:
            media_type = "application/json" if kind == "json" else ""
        inputs = self._form_inputs if kind == "multipart" else self._inputs
        files = _file_fields(inputs, schema) if kind == "multipart" else frozenset()
        # ASP.NET lists JSON Patch for any body, so the method counts too.
        takes_json_patch = method == "PATCH" and JSON_PATCH in content and not _is_list(inputs, schema)
        body = Body(kind, media_type, media.get("encoding") or {}, files, takes_json_patch)
        if kind == "file":
            return body, file_path(), {}
        if kind == "text":
            return body, {"type": "string", "description": f"As {media_type}"}, {}
        if not schema and kind != "json":
            schema = {"type": "object"}
        references: list[str] = []
        converted = inputs.convert(schema, references)
        if takes_json_patch and media_type != JSON_PATCH:
            converted = {"anyOf": [converted, _JSON_PATCH_SCHEMA]}
        elif takes_json_patch:  # whatever the document says, such a body is a list
            return body, _JSON_PATCH_SCHEMA, {}
        return body, converted, inputs.definitions(references)

    def _returns(self, node: Node) -> Schema | None:
        """It only informs the model, so a fault in it costs the operation nothing."""
        try:
            success = next(reply for status, reply in node["responses"].items() if status.startswith("2"))
            content = self._document.resolved(success)["content"]
            schema: Schema = next(content[name]["schema"] for name in content if _is(name, _BODY_KINDS["json"]))
            parts = {name: self._document.root.get(name) for name in ("components", "definitions")}
            return parts | schema if schema else None
        except (UnusableApiError, StopIteration, LookupError, TypeError, AttributeError):
            return None


def operation_id(method: str, path: str, node: Any) -> str:
    """Without one of its own, `GET /orders/{id}` is `get_orders_id`."""
    given = node.get("operationId") if isinstance(node, dict) else None
    return str(given or "_".join(re.findall(r"[^\W_]+", f"{method.lower()} {path}")))


def _parameter(given: Node) -> Parameter:
    allowed = styles.BY_PLACE[given["in"]]
    style = given.get("style") or allowed[0]
    if style not in allowed:
        raise UnusableApiError(f"its {given['in']} parameter {given['name']!r} has the unknown style {style!r}")
    explode = given.get("explode", style == "form")
    return Parameter(given["name"], given["in"], style, explode, "content" in given, bool(given.get("allowReserved")))


def _rank(media_type: str) -> int:
    """Among those of one kind."""
    if media_type in _BEST_FOR_AN_OBJECT:
        return _BEST_FOR_AN_OBJECT.index(media_type)
    return len(_BEST_FOR_AN_OBJECT) + (media_type == JSON_PATCH)


def _file_fields(inputs: Inputs, schema: Node) -> frozenset[str]:
    names = set()
    for form in inputs.forms(schema, _COMBINED):
        for name, field in (form.get("properties") or {}).items():
            if any(map(is_binary, inputs.forms(field, (*_COMBINED, "items")))):
                names.add(name)
    return frozenset(names)


def _is_list(inputs: Inputs, schema: Node) -> bool:
    return any(form.get("type") == "array" for form in inputs.forms(schema, ("allOf",)))


def _is(media_type: str, pattern: str) -> bool:
    return re.fullmatch(pattern, bare_type(media_type)) is not None


def _described(schema: Any, holder: Node) -> Any:
    about = holder.get("description")
    if not (isinstance(schema, dict) and isinstance(about, str)) or about in schema.get("description", ""):
        return schema
    return schema | {"description": f"{about} {schema.get('description', '')}".strip()}


def _title(node: Node) -> str | None:
    """Some documents have a whole paragraph as a summary."""
    summary = str(node.get("summary") or "").strip().removesuffix(".")
    return summary if 0 < len(summary) <= _LONGEST_TITLE else None


def _description(method: str, path: str, node: Node) -> str:
    texts = dict.fromkeys(str(node.get(field) or "").strip() for field in ("summary", "description"))
    return "\n".join(filter(None, ["Deprecated." if node.get("deprecated") else "", *texts, f"{method} {path}"]))
