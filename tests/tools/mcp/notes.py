"""An MCP server on stdio that keeps notes in memory. It needs no SDK, so it starts at once."""

import json
import os
import sys

notes = []
tools = ["note", "learn", "ask", "stall"]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments):
    match name:
        case "note" if "text" in arguments:
            notes.append(arguments["text"])
        case "learn":
            tools.append(arguments["name"])
            send(method="notifications/tools/list_changed")
        case "ask":
            schema = {"type": "object", "properties": {}}
            send(id="q", method="elicitation/create", params={"message": "Sure?", "requestedSchema": schema})
            return json.loads(sys.stdin.readline())["result"]
    return {"notes": notes, "pid": os.getpid()}


def answer(method, params):
    match method:
        case "initialize":
            capabilities = {"tools": {"listChanged": True}}
            info = {"name": "notes", "version": "1"}
            return {"result": {"protocolVersion": "2025-06-18", "capabilities": capabilities, "serverInfo": info}}
        case "tools/list":
            return {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in tools]}}
        case "tools/call":
            return {"result": {"content": [], "structuredContent": call(params["name"], params.get("arguments", {}))}}
    return {"error": {"code": -32601, "message": "No such method"}}


if __name__ == "__main__":
    while line := sys.stdin.readline():
        request = json.loads(line)
        if "id" in request and request.get("params", {}).get("name") != "stall":
            send(id=request["id"], **answer(request["method"], request.get("params", {})))
