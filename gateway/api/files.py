"""A session's files."""

from litestar import Router

router = Router("/api/sessions", route_handlers=[])
