"""The way to a model.

Every request to one is a `call`. It follows a `route` through the `upstreams` and their `pools`, past those in poor
`health`, `adapting` to refusals. Each try is an `attempt`; one whose reply the gateway itself reads is a `question`.
Plugins see each try through `hooks`.
One provider is a `client`, with its `oauth` tokens and each `response`. `local` is a small model on the CPU.
"""

from gateway.upstream.attempt import Attempt
from gateway.upstream.call import ModelCall
from gateway.upstream.client import Request, Upstream
from gateway.upstream.pools import Affinity
from gateway.upstream.question import ModelQuestion
from gateway.upstream.response import UpstreamResponse
from gateway.upstream.upstreams import Upstreams

__all__ = ["Affinity", "Attempt", "ModelCall", "ModelQuestion", "Request", "Upstream", "UpstreamResponse", "Upstreams"]
