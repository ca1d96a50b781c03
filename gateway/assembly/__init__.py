"""Putting a gateway together. `kit` builds its parts, `toolbox` fills its registry, and `asgi` makes it a web app."""

from gateway.assembly.kit import Kit, build, open_store, secret_key_of

__all__ = ["Kit", "build", "open_store", "secret_key_of"]
