"""The name under which `toolway check` finds a running server."""

from gateway.knowledge import find_server as find

__all__ = ["find"]
