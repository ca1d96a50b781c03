"""The OpenAPI document, read off the routes."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from importlib import metadata, resources
from typing import Annotated, Any, get_origin, get_type_hints

import msgspec
from litestar import Response
from litestar.handlers import HTTPRouteHandler
from litestar.params import ParameterKwarg
from litestar.routes import HTTPRoute
from litestar.types import ASGIApp
from litestar.typing import FieldDefinition

from gateway.api import mcp
from gateway.api.request import admin_only, auditor_only, authenticate
from gateway.api.routes import routers
from gateway.specification.additions import ErrorEnvelope
from gateway.specification.details import DETAILS, EVENTS, HEADERS, JSON, PARAMETERS, Details
from gateway.specification.schemas import Json, Schemas, prose

_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_NEEDS: dict[object, str] = {admin_only: " Needs an admin key.", auditor_only: " Needs an admin or auditor key."}
_REQUEST_ID = {
    "description": "The request's own `X-Request-Id`, or a new one. The log has it too.",
    "required": True,
    "schema": {"type": "string"},
}
_KEY = {"type": "http", "scheme": "bearer", "description": "An API key, or a session's token."}


@cache
def describe() -> Json:
    schemas = Schemas()
    paths: dict[str, Json] = {}
    for route, method, handler in _handlers():
        paths.setdefault(route.path_format, {})[method.lower()] = _operation(route, handler, schemas)
    headers = {
        name: {"name": name, "in": "header", "description": description, "schema": schemas.of(kind)}
        for name, (kind, description) in HEADERS.items()
    }
    error = _response("An error.", {JSON: ErrorEnvelope}, schemas)
    introduction = resources.files(__package__).joinpath("introduction.md").read_text("utf-8")
    return {
        "openapi": "3.1.0",
        "info": {"title": "Toolway", "version": metadata.version("toolway"), "description": introduction},
        "paths": paths,
        "components": {
            "securitySchemes": {"key": _KEY},
            "parameters": headers,
            "headers": {"X-Request-Id": _REQUEST_ID},
            "responses": {"Error": error},
            "schemas": schemas.components(),
        },
    }


def as_json(document: Json) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def _handlers() -> Iterator[tuple[HTTPRoute, str, HTTPRouteHandler]]:
    for route in (route for router in routers() for route in router.routes if isinstance(route, HTTPRoute)):
        served: dict[str, HTTPRouteHandler] = {
            method: handler for handler in route.route_handlers for method in handler.http_methods
        }
        for method in _METHODS:  # Litestar's own order differs from run to run
            if method in served and served[method].resolve_include_in_schema():
                yield route, method, served[method]


def _operation(route: HTTPRoute, handler: HTTPRouteHandler, schemas: Schemas) -> Json:
    function = inspect.unwrap(handler.fn)
    details = DETAILS.get(handler.handler_name, Details())
    guards = [guard for layer in handler.ownership_layers for guard in layer.guards or ()]
    asked = inspect.signature(function).parameters
    providers = [each.dependency for name, each in handler.resolve_dependencies().items() if name in asked]
    operation: Json = {
        "operationId": handler.handler_name,
        "tags": handler.resolve_tags(),
        "description": prose(function.__doc__) + "".join(_NEEDS.get(guard, "") for guard in guards),
        "security": [{"key": []}] if authenticate in guards or mcp.admit in guards else [],
        "parameters": [
            *_parameters(function, route.path_parameters, schemas),
            *(each for source in providers for each in _parameters(source, (), schemas)),
            *({"$ref": f"#/components/parameters/{name}"} for name in details.headers),
        ],
    }
    body = dict(details.body)
    if "body" in handler.opt:
        body = {JSON: handler.opt["body"]} | body
    if body:
        content = _content(body, schemas)
        if details.example:
            content[JSON]["example"] = details.example
        operation["requestBody"] = {"required": True, "content": content}
        if details.caption:
            operation["requestBody"]["description"] = details.caption
    error: Json = {"$ref": "#/components/responses/Error"}
    if details.error:
        error = _response("An error.", {JSON: (ErrorEnvelope, details.error)}, schemas)
    operation["responses"] = {
        str(handler.status_code): _response("Success.", details.reply or _returned(handler, function), schemas),
        **{str(status): _response(meaning, {}, schemas) for status, meaning in details.empty_replies.items()},
        "4XX": error,
        "5XX": error,
    }
    return operation


def _parameters(function: Any, in_path: Collection[str], schemas: Schemas) -> Iterator[Json]:
    hints = get_type_hints(function, include_extras=True)
    for name, parameter in inspect.signature(function).parameters.items():
        field = FieldDefinition.from_annotation(hints[name])
        declared = field.kwarg_definition
        if not isinstance(declared, ParameterKwarg):
            continue
        kind = field.annotation
        if field.is_optional:  # it may be left out, but a URL has no way to say null
            [kind] = (each for each in field.args if each is not type(None))
        limits = {limit: getattr(declared, limit) for limit in ("ge", "le", "min_length", "max_length")}
        default = {} if parameter.default in (parameter.empty, None) else {"default": parameter.default}
        description = declared.description or PARAMETERS.get(name)
        yield {
            "name": name,
            "in": "path" if name in in_path else "query",
            "required": parameter.default is parameter.empty,
            **({"description": description} if description else {}),
            "schema": schemas.of(Annotated[kind, msgspec.Meta(**limits, extra_json_schema=default)]),
        }


def _returned(handler: HTTPRouteHandler, function: Any) -> Json:
    """A route that writes its own reply has a real schema only once it is in `DETAILS`."""
    kind = get_type_hints(function)["return"]
    origin = get_origin(kind) or kind
    opaque = kind == ASGIApp or (inspect.isclass(origin) and issubclass(origin, Response | bytes))
    media_type = getattr(handler.media_type, "value", handler.media_type) or JSON
    return {media_type.partition(";")[0]: {} if opaque else kind}


def _response(description: str, bodies: Mapping[str, Any], schemas: Schemas) -> Json:
    headers = {"X-Request-Id": {"$ref": "#/components/headers/X-Request-Id"}}
    response: Json = {"description": description, "headers": headers}
    if bodies:
        response["content"] = _content(bodies, schemas)
    return response


def _content(bodies: Mapping[str, Any], schemas: Schemas) -> Json:
    return {
        media_type: {"schema": _event(schemas.of(kind)) if media_type == EVENTS else schemas.of(kind)}
        for media_type, kind in bodies.items()
    }


def _event(payload: Json) -> Json:
    """One server-sent event."""
    data = {
        "type": "string",
        "description": "The event's JSON. A stream of Chat Completions ends with `[DONE]`.",
        "anyOf": [{"contentMediaType": JSON, "contentSchema": payload}, {"const": "[DONE]"}],
    }
    return {"type": "object", "properties": {"data": data}, "required": ["data"]}
