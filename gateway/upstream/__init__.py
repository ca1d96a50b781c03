"""The hop to the model: one provider (`client`), its replies (`response`), and routing with retries (`routing`)."""

from gateway.upstream.client import Upstream
from gateway.upstream.response import Response
from gateway.upstream.routing import Attempts, Upstreams

__all__ = ["Attempts", "Response", "Upstream", "Upstreams"]
