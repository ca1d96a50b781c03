"""An operation of Swagger 2.0, in the words of OpenAPI 3."""

from typing import Any

from gateway.tools.openapi.document import ApiDocument, Node, UnusableApiError

_OF_A_PARAMETER = ("name", "in", "description", "required", "collectionFormat", "allowEmptyValue")
"""Its other fields are its schema."""
_STYLES = {"csv": "form", "multi": "form", "ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}
_FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"


def as_openapi_3(document: ApiDocument, operation: Node, of_the_path: list[Any]) -> Node:
    """With the parameters of its path among its own."""
    listed = map(document.resolved, of_the_path + document.parameters(operation))
    parameters = list({(each["in"], each["name"]): each for each in listed}.values())
    consumes = operation.get("consumes") or document.root.get("consumes") or []
    bodies = [each for each in parameters if each["in"] == "body"]
    fields = [each for each in parameters if each["in"] == "formData"]
    converted = operation | {
        "parameters": [_parameter(each) for each in parameters if each["in"] not in ("body", "formData")],
        "responses": {status: _response(document, each) for status, each in (operation.get("responses") or {}).items()},
    }
    if bodies:
        converted["requestBody"] = _body(bodies[-1], consumes)
    elif fields:
        converted["requestBody"] = _form(fields, consumes)
    return converted


def _parameter(given: Node) -> Node:
    converted = {name: given[name] for name in _OF_A_PARAMETER if name in given} | {"schema": _schema(given)}
    return converted | _style(given) if given["in"] == "query" else converted


def _schema(given: Node) -> Node:
    if given.get("type") == "file":
        return {"type": "string", "format": "binary"}
    return given.get("schema") or {name: value for name, value in given.items() if name not in _OF_A_PARAMETER}


def _style(given: Node) -> Node:
    if given.get("type") != "array":
        return {}
    kind = given.get("collectionFormat", "csv")
    return {"style": _STYLES.get(kind, kind), "explode": kind == "multi"}


def _body(given: Node, consumes: list[str]) -> Node:
    content = {name: {"schema": given.get("schema") or {}} for name in consumes or ["application/json"]}
    return {"description": given.get("description"), "required": given.get("required"), "content": content}


def _form(fields: list[Node], consumes: list[str]) -> Node:
    has_files = any(each.get("type") == "file" for each in fields)
    is_multipart = has_files or (_MULTIPART in consumes and _FORM not in consumes)
    required = [each["name"] for each in fields if each.get("required")]
    properties = {each["name"]: _schema(each) | {"description": each.get("description")} for each in fields}
    media = {
        "schema": {"type": "object", "properties": properties, "required": required},
        "encoding": {each["name"]: _style(each) for each in fields},
    }
    return {"required": bool(required), "content": {_MULTIPART if is_multipart else _FORM: media}}


def _response(document: ApiDocument, given: Any) -> Node:
    try:
        schema = document.resolved(given).get("schema")
    except UnusableApiError:
        return {}
    return {"content": {"application/json": {"schema": schema}}} if schema else {}
