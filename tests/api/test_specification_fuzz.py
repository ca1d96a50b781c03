"""schemathesis over every route of the specification: no 5xx, and no reply outside its schema."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import CHECKS, load_all_checks

from gateway import Attachment, ToolResult, tool
from gateway.specification.document import describe
from tests.support import needs
from tests.support.background import eventually
from tests.support.citing import will_cite_both
from tests.support.issuer import STAFF, ScriptedIssuer
from tests.support.model import ScriptedModel, call, say
from tests.support.vendor_requests import with_vendors_fields
from tests.tools.mcp.tracker import serving_tracker

CHECK_NAMES = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
KEY = "the-fuzzer's-key"
OPERATIONS = {
    operation["operationId"]: operation for item in describe()["paths"].values() for operation in item.values()
}


@tool(cache=True)
async def echo(text: str = "") -> dict[str, str]:
    """Say it again."""
    return {"text": text}


@tool()
async def guarded() -> None:
    """Wait for approval."""


@tool()
async def write_up() -> ToolResult:
    """Make a file."""
    return ToolResult(attachments=[Attachment(b"All is well.", name="report.txt")])


class TolerantModel(ScriptedModel):
    """It takes any request, since standard mode relays nonsense too, and calls the first tool that it is offered."""

    def _reply_to(self, received):
        reply = say("Done.")
        match received.get("tools"), received["messages"][-1]["role"]:
            case [{"function": {"name": str(name)}}, *_], role if role != "tool":
                reply = call(name)
        reply = self._script.popleft() if self._script else reply
        received.setdefault("model", "test-model")
        return self._streamed(reply, received) if received.get("stream") else self._whole(reply, received)


@pytest.fixture
def model():
    with closing(TolerantModel()) as model:
        yield model


class Target:
    """A gateway with only test tools. For the routes of one `tag`, it also has what is slow to set up."""

    def __init__(self, serve, model, stack, tag):
        self._model, self._tag = model, tag
        enabled = {
            "echo",
            {"knowledge": "knowledge_search", "approvals": "guarded", "files": "write_up"}.get(tag, "echo"),
        }
        tools = {"*": {"enabled": False}} | {name: {"enabled": True, "approval": name == "guarded"} for name in enabled}
        keys = [{"name": "ops", "key": KEY, "admin": True}]
        config = {"tools": tools, "keys": keys, "rag": {"enabled": tag == "knowledge"}, "upstream": {"apis": ["chat"]}}
        if tag in (None, "sessions"):
            config["limits"] = {"link_seconds": 1}  # a chat's stream lasts for half of that
        if tag in ("mcp", "credentials"):
            issuer = stack.enter_context(closing(ScriptedIssuer()))
            tracker = stack.enter_context(serving_tracker())
            config |= {"identity": issuer.settings, "roles": {"staff": STAFF}}
            config["mcp_servers"] = {"echo": {"url": tracker.url, "oauth": True, "pin": True}}
        self.gateway = gateway = serve(echo, guarded, write_up, **config)
        assert {each["name"] for each in gateway.api("GET", "/api/tools")["tools"]} == enabled

        self._known = {"model": "agent", "name": "echo", "path": "notes.txt", "doc_id": "d1"}
        self._known |= {"agent": "agent", "server": "echo", "tool": "echo"}
        if tag == "knowledge":
            gateway.api("POST", "/api/knowledge/documents", {"documents": [{"doc_id": "d1", "content": "A page."}]})
        if tag == "approvals":
            turn = gateway.open_stream(model="agent", gateway={"tools": ["guarded"], "events": True})
            stack.enter_context(turn)
            [approval] = eventually(gateway.approvals)
            self._known["approval_id"] = approval["id"]
        self.document = with_vendors_fields(gateway.api("GET", "/openapi.json"))
        self._schema = schemathesis.openapi.from_dict(self.document)
        self._http = stack.enter_context(requests.Session())
        self._http.trust_env = False

    def fuzz(self, operation_id, examples):
        """Send so many valid requests and as many invalid ones, and return the statuses that came back."""
        self._fill_session(operation_id)
        self._make_subject(operation_id)
        operation = self._schema.find_operation_by_id(operation_id)
        load_all_checks()
        checks, statuses = CHECKS.get_by_names(CHECK_NAMES), set()

        for mode in schemathesis.GenerationMode:

            @settings(max_examples=examples, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
            @given(operation.as_strategy(generation_mode=mode), st.booleans(), st.booleans())
            def run(case, at_random, stream):
                if not at_random:
                    self._aim(case, stream)
                headers = {"authorization": f"Bearer {KEY}"}
                response = case.call(base_url=self.gateway.url, session=self._http, headers=headers)
                case.validate_response(response, checks=checks)
                statuses.add(response.status_code)

            with suppress(Unsatisfiable):  # a route that takes nothing cannot be given anything wrong
                run()
        assert statuses, f"No request could be made for {operation_id}."
        if operation_id in ("follow_mcp", "follow_agent_mcp"):
            statuses.add(self._open_notices(operation.path.replace("{agent}", "agent")))
        return statuses

    def _open_notices(self, path):
        """That stream never ends, so schemathesis cannot read it."""
        client = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "fuzzer", "version": "1"}}
        hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client}
        headers = {"accept": "application/json, text/event-stream"}
        headers["mcp-session-id"] = self.gateway.http.post(path, json=hello, headers=headers).headers["mcp-session-id"]
        with self.gateway.http.stream("GET", path, headers=headers) as reply:
            assert reply.headers["content-type"].startswith("text/event-stream")
            return reply.status_code

    def _fill_session(self, session_id):
        self._known["session_id"] = self._known["conversation_id"] = session_id
        self.gateway.chat("Hi", model="agent", session=session_id, allow=["echo"])
        if OPERATIONS[session_id]["tags"][0] in ("responses", "conversations"):
            fields = {"conversation": session_id} if "conversation" in session_id else {"background": True}
            made = self.gateway.api("POST", "/v1/responses", {"model": "agent", "input": "Hi", **fields})
            self._known |= {"response_id": made["id"], "item_id": made["output"] and made["output"][-1]["id"]}
        self.gateway.api("PUT", f"/api/sessions/{session_id}/files/notes.txt", content=b"Notes")
        if session_id == "import_export":
            self._export = self.gateway.http.get(f"/api/sessions/{session_id}/export").content
            self.gateway.api("DELETE", f"/api/sessions/{session_id}")

    def _make_subject(self, operation_id):
        """What the one route under test reads, changes or deletes."""
        gateway, known = self.gateway, self._known
        if self._tag == "keys":
            gateway.api("POST", "/api/keys", {"name": known["name"]})
        elif self._tag == "credentials":
            known["user"] = "ann"
            gateway.api("PUT", f"/api/users/ann/credentials/{known['name']}", {"value": "a-secret"})
        elif self._tag == "cache":
            gateway.call_tool("echo")
            known["entry_id"] = gateway.api("GET", "/api/cache/entries?tool=echo")["entries"][0]["id"]
        elif self._tag == "ledger":
            known["request_id"] = gateway.api("GET", "/api/requests")["requests"][0]["id"]
        elif self._tag == "files" and operation_id == "follow_link":
            link = urlsplit(gateway.call_tool("write_up")["files"][0]["url"])
            known |= {"path": link.path.removeprefix("/files/"), **dict(parse_qsl(link.query))}
        elif self._tag == "knowledge" and "passage" in operation_id:
            will_cite_both(gateway, self._model)
            source = gateway.chat("Hi", model="agent").gateway["sources"][0]
            known |= {name: source[name] for name in ("doc_id", "collection", "label")}
            known |= parse_qsl(urlsplit(source["url"]).query)

    def _aim(self, case, stream):
        """Random names would seldom get past 404, so name things that exist. Nor is a stream often asked for."""
        known = self._known
        case.path_parameters = {name: known.get(name, value) for name, value in case.path_parameters.items()}
        case.query = {name: known.get(name, value) for name, value in case.query.items() if name != "key"}
        if case.path.startswith("/files/"):
            case.query = {"ticket": known.get("ticket", "")}
        if case.path.endswith(("/chat/completions", "/responses", "/messages", "_tokens")) and isinstance(
            case.body, dict
        ):
            case.body = case.body | {"model": "agent", "stream": stream}
            case.headers.setdefault("X-Tool-Events", "true")
        if case.path == "/api/session-imports":
            case.body = self._export


@pytest.fixture
def target(serve, model):
    with ExitStack() as stack:

        def start(tag=None):
            if tag == "knowledge":
                needs.module("sentence_transformers")
            return Target(serve, model, stack, tag)

        yield start


@pytest.mark.slow
def test_a_few_requests_to_every_route(target):
    started = target()

    statuses = set().union(*(started.fuzz(operation_id, examples=2) for operation_id in OPERATIONS))

    assert {200, 400, 404} <= statuses


@pytest.mark.slow
@pytest.mark.parametrize("operation_id", OPERATIONS)
def test_many_requests_to_one_route(target, operation_id):
    [tag] = OPERATIONS[operation_id]["tags"]

    statuses = target(tag).fuzz(operation_id, examples=200 if operation_id == "create_chat_completion" else 50)

    assert 200 in statuses, "No request got far enough to have its reply checked."


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_boundary_values_and_chains_of_requests(target, tmp_path):
    started = target()
    (tmp_path / "openapi.json").write_text(json.dumps(started.document))
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", started.gateway.url]
    command += ["--no-color"]
    command += ["--phases", "examples,coverage,stateful", "--checks", ",".join(CHECK_NAMES), "--max-examples", "20"]
    command += ["--seed", "1", "--generation-database", "none", "--suppress-health-check", "all"]
    command += ["--header", f"Authorization: Bearer {KEY}", "--request-timeout", "120"]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Tested: {len(OPERATIONS)}\n" in done.stdout


@pytest.mark.slow
def test_a_chats_stream_is_labelled_as_one(target):
    reply = target().gateway.http.get("/api/sessions/s/chat?stream=true")

    assert [each.partition(";")[0] for each in reply.headers.get_list("content-type")] == ["text/event-stream"]
