"""The MCP client: it keeps a connection to each configured server, and offers that server's tools as ours.

Only `settings` and `servers` can be imported without loading the SDK, which takes about a second.
"""

from gateway.tools.mcp.servers import McpServers, McpStatus
from gateway.tools.mcp.settings import McpServerSettings

__all__ = ["McpServerSettings", "McpServers", "McpStatus"]
