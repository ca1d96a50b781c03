"""The knowledge base's routes."""

from litestar import Router

router = Router("/api/knowledge", route_handlers=[])
