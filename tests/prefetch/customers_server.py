"""An MCP server whose results are JSON text."""

import json

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("customers")
READS = ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READS)
def customer(number: int) -> str:
    return json.dumps({"orders": [{"number": number + 1}]})


@server.tool(annotations=READS)
def order(number: int) -> str:
    return json.dumps({"order": number})


server.run()
