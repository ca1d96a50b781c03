"""The API's reference."""

from litestar import Router

router = Router("/docs", route_handlers=[])
