"""A call's arguments as an HTTP request. Reading the files of a body blocks."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import httpx
import msgspec

from gateway.core.encoding import json_text
from gateway.tools.files import Workspace
from gateway.tools.files.media import media_type_of
from gateway.tools.headers import is_header
from gateway.tools.http_request.settings import READS
from gateway.tools.openapi import styles
from gateway.tools.openapi.document import Node
from gateway.tools.openapi.operation import BODY, JSON_PATCH, VARIABLE, Body, Operation
from gateway.tools.openapi.settings import OpenApiSettings
from gateway.toolspec import ToolError


class OperationRequest(NamedTuple):
    target: str
    """The path and the query."""
    headers: dict[str, str]
    body: bytes | None


def write(
    operation: Operation, arguments: Mapping[str, Any], workspace: Workspace, api: OpenApiSettings
) -> OperationRequest:
    variables: dict[str, str] = {}
    query: list[str] = []
    headers = {"accept": "application/json, */*;q=0.8"}
    for argument, parameter in operation.parameters.items():
        value = arguments.get(argument)
        if value is None:
            if parameter.place != "path" and argument in operation.schema["required"]:
                raise ToolError(f"{argument} is required, and null cannot be sent. Give it a value.")
            continue
        name = parameter.name
        if parameter.as_json:
            value = json_text(value)
        lost: list[str] = []
        if parameter.place == "path":
            variables[name] = styles.in_path(name, value, parameter.style, parameter.explode, lost)
        elif parameter.place == "query":
            pairs = styles.in_query(name, value, parameter.style, parameter.explode, lost)
            query += map(styles.with_reserved, pairs) if parameter.allows_reserved else pairs
        else:
            headers[name.lower()] = styles.simple(value, parameter.explode, styles.text).strip()
            if not is_header(name, headers[name.lower()]):
                raise ToolError(f"{argument} goes in a header, so it must be one line of ASCII.")
        _check_dispensable(lost, argument, operation)

    # Some documents tell two operations of one path apart by a fragment, or by a fixed query.
    path, _, fixed_query = operation.path.partition("#")[0].partition("?")
    path = "/".join(_segment(each, variables, api.allow_slashes) for each in path.split("/"))
    if fixed_query:
        query.insert(0, _segment(fixed_query, variables, allow_slashes=True))
    content = None
    if operation.body and BODY in arguments:
        lost = []
        files = _Files(workspace, api.max_bytes)
        headers["content-type"], content = _body(operation.body, arguments[BODY], files, lost)
        _check_dispensable(lost, BODY, operation)
    return OperationRequest(f"{path}?{'&'.join(query)}" if query else path, headers, content)


def _check_dispensable(lost: list[str], argument: str, operation: Operation) -> None:
    """A query or a form cannot say `ids: []`. Without it, "delete none of them" would arrive as "delete all"."""
    if not lost:
        return
    if argument in operation.schema["required"] or operation.method not in READS:
        part = lost[0]
        subject = argument if part == argument else f"{part} in {argument}"
        raise ToolError(f"{subject} is empty, and the API would take that for no {part} at all. So nothing was sent.")


def _segment(template: str, variables: Mapping[str, str], allow_slashes: bool) -> str:
    names = VARIABLE.findall(template)
    if not names:
        return template
    segment = VARIABLE.sub(lambda variable: variables.get(variable[1], ""), template)
    # Many servers decode a path before they route it, and Java's drop what follows a semicolon.
    parts = unquote(segment).replace("\\", "/").split("/")
    if len(parts) > 1 and not allow_slashes:
        raise ToolError(f"{names[0]} is one segment of a path, so it cannot hold a slash (allow_slashes).")
    if not all(map(variables.get, names)) or any(part == "" or part.partition(";")[0] in (".", "..") for part in parts):
        raise ToolError(f"{names[0]} is one segment of a path, so it cannot be empty, `.` or `..`.")
    return segment


class _Files:
    def __init__(self, workspace: Workspace, max_bytes: int) -> None:
        self._workspace = workspace
        self._max_bytes = max_bytes
        self._room = max_bytes

    def read(self, path: Any) -> tuple[str, bytes, str]:
        """Its name, its content and its type."""
        with self._workspace.open(str(path)) as file:
            content = file.read(self._room + 1)
        self._room -= len(content)
        if self._room < 0:
            raise ToolError(
                f"One request can send {self._max_bytes:,} bytes of files (max_bytes), so nothing was sent."
            )
        return PurePosixPath(path).name, content, media_type_of(content, path)


def _body(body: Body, value: Any, files: _Files, lost: list[str]) -> tuple[str, bytes]:
    """Its Content-Type, and its bytes. The names of the fields that a form cannot hold are added to `lost`."""
    if body.kind == "json":
        is_json_patch = body.takes_json_patch and isinstance(value, list)
        return JSON_PATCH if is_json_patch else body.media_type, msgspec.json.encode(value)
    if body.kind == "text":
        return body.media_type or "text/plain", styles.text(value).encode()
    if body.kind == "file":
        _, content, media_type = files.read(value)
        return body.media_type or media_type, content
    if not isinstance(value, dict):
        raise ToolError("body must be an object of the form's fields.")
    if body.kind == "multipart":
        return _multipart(body, value, files, lost)
    pairs: list[str] = []
    for name, item in value.items():
        encoding = body.encodings.get(name, {})
        is_json = isinstance(item, dict) and not _has_style(encoding)
        pairs += _in_form(name, json_text(item) if is_json else item, encoding, lost)
    return body.media_type, "&".join(pairs).encode()


def _has_style(encoding: Node) -> bool:
    return "style" in encoding or "explode" in encoding


def _in_form(name: str, value: Any, encoding: Node, lost: list[str]) -> Iterator[str]:
    style = encoding.get("style", "form")
    return styles.in_query(name, value, style, encoding.get("explode", style == "form"), lost)


def _only_type(declared: Any) -> str | None:
    """A part's `contentType` may be a list or a wildcard, which leaves the choice to us."""
    return declared if isinstance(declared, str) and re.fullmatch(r"[\w.+-]+/[\w.+-]+", declared, re.ASCII) else None


def _multipart(body: Body, fields: dict[str, Any], files: _Files, lost: list[str]) -> tuple[str, bytes]:
    parts: list[tuple[str, Any]] = []
    for name, value in fields.items():
        encoding = body.encodings.get(name, {})
        if name not in body.file_fields and _has_style(encoding):
            for pair in _in_form(name, value, encoding, lost):
                field, text = map(unquote, pair.split("=", 1))
                parts.append((field, (None, text.encode())))
            continue
        declared = _only_type(encoding.get("contentType"))
        is_one_document = declared and "json" in declared and name not in body.file_fields
        items = value if isinstance(value, list) and not is_one_document else [value]
        if not items or None in items:
            lost.append(name)
        for item in items:
            if name in body.file_fields and isinstance(item, str):
                file_name, content, media_type = files.read(item)
                parts.append((name, (file_name, content, declared or media_type)))
            elif item is not None:
                usual = "application/json" if isinstance(item, dict | list) else None
                parts.append((name, (None, styles.text(item).encode(), declared or usual)))
    if not parts:
        return "multipart/form-data; boundary=empty", b"--empty--\r\n"
    encoded = httpx.Request("POST", "/", files=parts)
    return encoded.headers["content-type"], encoded.read()
