"""The MCP client: it connects to each configured server, and offers what that has as ours.

A `server` chooses each caller's `connection`, which its `pool` holds. A connection reads the server's `offer`, and the
`catalog` says who sees which. `oauth` signs users in, and its requests pass the `guard`.

Only `settings`, `servers` and `records` can be imported without loading the SDK, which takes about a second.
"""

from gateway.tools.mcp.servers import McpServers, McpStatus
from gateway.tools.mcp.settings import McpServerSettings

__all__ = ["McpServerSettings", "McpServers", "McpStatus"]
