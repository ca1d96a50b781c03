"""The MCP client: it keeps a connection to each configured server, and offers that server's tools as ours."""

from gateway.tools.mcp.settings import McpServerSettings

__all__ = ["McpServerSettings"]
