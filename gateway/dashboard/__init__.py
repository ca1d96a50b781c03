"""The dashboard."""

from litestar import Router

router = Router("/dashboard", route_handlers=[])
