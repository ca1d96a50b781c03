"""Reading a URL under /api as its sender meant it: an id may hold a slash, and no parameter is passed over."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

from gateway.errors import BadRequestError

_PREFIXES = ("/api/", "/dashboard/api/")
_ESCAPED = "toolway_escaped"
"""Set in a scope whose path has been escaped."""
_PARAMETERS = "query_parameters"
"""Where a handler's options keep what `_parameters_of` has found."""


def with_whole_ids(scope: Mapping[str, Any]) -> Mapping[str, Any]:
    """A server decodes `%2F` before the route is chosen, which would cut an id in two. This keeps it escaped."""
    raw_path = scope.get("raw_path") or b""
    if b"%2f" not in raw_path.lower():
        return scope
    segments = [unquote(each) for each in raw_path.partition(b"?")[0].split(b"/")]
    is_api = scope["path"].removeprefix(scope.get("root_path", "")).startswith(_PREFIXES)
    if not is_api or "/".join(segments) != scope["path"]:  # as when a middleware has rewritten the path
        return scope
    path = "/".join(each.replace("%", "%25").replace("/", "%2F") for each in segments)
    return {**scope, "path": path, _ESCAPED: True}


async def read_url(request: Any, handler: Any) -> None:
    """A guard. A filter that is misspelt must not be lost, or `DELETE /api/cache?user=x` would delete everything."""
    scope = request.scope
    if scope.get(_ESCAPED):
        scope["path_params"] = {name: unquote(value) for name, value in scope["path_params"].items()}
    if not (scope["query_string"] and scope["path"].startswith(_PREFIXES)):
        return
    takes_several = _parameters_of(handler, scope["path_params"])
    seen = set()
    for name, _ in parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True):
        if name not in takes_several:
            known = ", ".join(sorted(takes_several)) or "none"
            problem = f"{name[:100]!r} is not a query parameter of this route. It takes {known}."
            raise BadRequestError(problem, param=name[:100], code="unknown_parameter")
        if name in seen and not takes_several[name]:
            raise BadRequestError(f"{name} is given twice. Give it once.", param=name, code="invalid_value")
        seen.add(name)


def _parameters_of(handler: Any, path_parameters: Mapping[str, Any]) -> dict[str, bool]:
    """The query parameters in a handler's signature, and whether each is a list."""
    if _PARAMETERS not in handler.opt:
        expected = handler.create_kwargs_model(path_parameters).expected_query_params
        handler.opt[_PARAMETERS] = {each.field_alias: each.is_sequence for each in expected}
    parameters: dict[str, bool] = handler.opt[_PARAMETERS]
    return parameters
