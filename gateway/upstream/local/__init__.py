"""A small model on the CPU, so that Toolway can be tried with no provider. It is a demonstration.

`model` runs in the gateway. `child` is the process that it starts, to `convert` the weights and then to serve them.
"""

from gateway.upstream.local.model import LocalModel

__all__ = ["LocalModel"]
