"""An MCP server that no SDK checks, so it can send what real ones do. Run as a program, it speaks on stdio."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def answer(request, tools, instructions=None):
    """Any tool answers with its argument `result`, or with the text that `cut` holds as JSON, or with its arguments."""
    match request["method"]:
        case "initialize":
            info = {"serverInfo": {"name": "wild", "version": "1"}, "instructions": instructions}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}} | info
        case "tools/list":
            result = {"tools": tools}
        case "tools/call":
            given = request["params"].get("arguments", {})
            text = json.loads(given["cut"]) if "cut" in given else json.dumps(given)
            result = given.get("result") or {"content": [{"type": "text", "text": text}]}
        case _:
            return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "No such method"}}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, token = self.server, self.headers.get("authorization")
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if server.tokens and token not in server.tokens:
            return self.reply(401)
        if "id" not in request:
            return self.reply(202)
        if request["method"] == "tools/list":
            server.listed.append(request.get("params", {}).get("cursor"))
        if request["method"] in server.busy:
            return self.reply(429, **{"retry-after": server.busy[request["method"]]})
        if request["method"] == "tools/list" and server.pages:
            page = {"jsonrpc": "2.0", "id": request["id"], "result": server.pages[server.listed[-1]]}
            return self.reply(200, json.dumps(page))
        session = self.headers.get("mcp-session-id")
        if request["method"] == "initialize":
            server.opened.append(token)
            session = str(len(server.opened))
        if request["method"] == "tools/call":
            server.calls.append((token, session))
            if request["params"]["name"] == "whoami":
                request["params"]["arguments"] = {"token": token, "user": self.headers.get("x-user")}
        tools, instructions = server.by_token.get(token) or (server.tools, server.instructions)
        return self.reply(200, json.dumps(answer(request, tools, instructions)), session)

    def do_GET(self):
        self.reply(405)

    def do_DELETE(self):
        self.server.closed.append(self.headers.get("authorization"))
        self.reply(200)

    def reply(self, status, body="", session=None, **headers):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        for name, value in headers.items():
            self.send_header(name, value)
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving_wild():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tools, server.instructions, server.tokens = [{"name": "reply", "inputSchema": {}}], None, None
        server.opened, server.closed, server.calls = [], [], []
        server.by_token, server.pages, server.busy, server.listed = {}, {}, {}, []
        server.url = f"http://127.0.0.1:{server.server_address[1]}/mcp"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            print(json.dumps(answer(message, [{"name": "reply", "inputSchema": {}}])), flush=True)
