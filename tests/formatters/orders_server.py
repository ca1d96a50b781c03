"""An MCP server whose results are JSON text, in each of the forms that the SDK gives it."""

import json

from mcp.server import MCPServer

ORDER = {"id": "A1", "city": "北京", "items": [{"sku": "X", "units": 2}]}
server = MCPServer("orders")


@server.tool(structured_output=False)
def text() -> str:
    return json.dumps(ORDER, indent=2)


@server.tool()
def wrapped() -> str:
    return json.dumps(ORDER, indent=2)


@server.tool(structured_output=False)
def blocks() -> list[dict]:
    return [ORDER, ORDER]


server.run()
