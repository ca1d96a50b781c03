"""Prometheus metrics."""

from litestar import Router

router = Router("/metrics", route_handlers=[])
