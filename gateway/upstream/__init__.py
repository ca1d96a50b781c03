"""The hop to the model: one provider (`client`, `oauth`), its replies (`response`), and `routing` with retries.

`local` is a small model on the CPU, which stands in for a provider.
"""

from gateway.upstream.client import Upstream
from gateway.upstream.response import Response
from gateway.upstream.routing import Attempts, Upstreams

__all__ = ["Attempts", "Response", "Upstream", "Upstreams"]
