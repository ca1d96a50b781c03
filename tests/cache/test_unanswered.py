"""A write that got no answer may still take effect, so what is read meanwhile is not kept."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from gateway import ToolError, tool

pytestmark = pytest.mark.slow

ANYTHING = {"type": "object"}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "lab", "version": "1"},
    },
    "tools/list": {
        "tools": [
            {"name": "read", "inputSchema": ANYTHING, "annotations": {"readOnlyHint": True}},
            {"name": "write", "inputSchema": ANYTHING},
        ]
    },
    "tools/call": {"content": [{"type": "text", "text": "done"}]},
}


class Lab(BaseHTTPRequestHandler):
    """An MCP server. A call's `ending` says how it is answered."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        ending = message.get("params", {}).get("arguments", {}).get("ending")
        reply = {"jsonrpc": "2.0", "id": message.get("id")}
        if ending == "drop":
            return
        if ending == "empty stream":
            self.answer(200, "", "text/event-stream")
        elif isinstance(ending, int):
            self.answer(ending)
        elif "id" not in message:
            self.answer(202)
        elif ending == "refusal" or message["method"] not in RESULTS:
            self.answer(200, json.dumps(reply | {"error": {"code": -32601, "message": "No."}}))
        else:
            self.answer(200, json.dumps(reply | {"result": RESULTS[message["method"]]}))

    def answer(self, status, body="", content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def lab_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Lab) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/mcp"
        server.shutdown()


def is_kept(gateway, name):
    first, second = [gateway.call_tool(name) for _ in range(2)]
    assert first["result"]["data"] == "done"
    return second["metadata"]["cached"]


def test_a_write_to_an_mcp_server_holds_its_reads_unless_it_was_answered(serve, lab_url):
    kept_after = {"drop": False, "empty stream": False, 202: False, 502: False, 504: False}
    kept_after |= {"result": True, "refusal": True, 400: True, 429: True}
    names = {ending: f"lab{number}" for number, ending in enumerate(kept_after)}
    gateway = serve(mcp_servers={name: {"url": lab_url} for name in names.values()}, tools={"*__read": {"cache": True}})

    for ending, name in names.items():
        gateway.call_tool(f"{name}__write", {"ending": ending})

    assert {ending: is_kept(gateway, f"{name}__read") for ending, name in names.items()} == kept_after


@pytest.mark.parametrize(
    ("failure", "is_wrapped", "kept"),
    [
        (httpx.ReadTimeout("slow"), False, False),
        (ConnectionResetError(), True, False),
        (TimeoutError(), False, False),
        (ValueError(), True, True),
    ],
)
def test_a_plugins_write_holds_its_reads_if_its_own_request_broke_off(serve, failure, is_wrapped, kept):
    @tool(cache=True)
    def read() -> str:
        return "done"

    @tool
    def write() -> str:
        if is_wrapped:
            raise ToolError("The order may not have been placed.") from failure
        raise failure

    gateway = serve(read, write)

    gateway.call_tool("write")

    assert is_kept(gateway, "read") == kept
