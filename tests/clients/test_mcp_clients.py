"""The official MCP clients and the official conformance suite, as users of the gateway."""

import asyncio
import json
import re
import subprocess
import sys
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientInformationFull, OAuthClientMetadata

from gateway import tool
from tests.support.background import eventually
from tests.support.gateways import write_config
from tests.support.issuer import CLIENT_ID, CLIENT_SECRET
from tests.support.mcp_clients import ACCEPT, MODERN, User, connected, names, rpc, text
from tests.support.node import node_22, node_folder, node_program
from tests.tools.mcp.showcase import Showcase

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

OLDER = "2025-11-25"
DEPRECATED = {
    OLDER: {"logging-set-level", "tools-call-with-logging", "tools-call-sampling"},
    MODERN: {
        "input-required-result-basic-sampling",
        "input-required-result-basic-list-roots",
        "input-required-result-multiple-input-requests",  # of which one is for sampling, and one for roots
        "input-required-result-capability-check",  # with a client that has only sampling
    },
}


def everything():
    return {"all": {"command": node_program("mcp-server-everything"), "args": ["stdio"]}}


def typescript(task, **given):
    command = ["node", "clients/mcp.mjs", task, json.dumps(given)]
    return subprocess.Popen(command, cwd=node_folder(), stdout=subprocess.PIPE)


def printed_by(process):
    with process:
        try:
            return json.loads(process.communicate(timeout=120)[0])
        finally:
            process.kill()


def toolway_mcp(config_file, *arguments):
    return {"command": sys.executable, "args": ["-m", "gateway", "mcp", "--config", str(config_file), *arguments]}


def check_tour(seen):
    assert seen["title"] == "Echo Tool"
    assert seen["echo"] == "Echo: hi"
    assert seen["structured"] == ["temperature", "conditions", "humidity"]
    assert seen["progress"][:2] == [1, 2]  # the server sends its last together with the result
    assert seen["question"].startswith("The MCP server all asks: ")
    assert "Ann" in seen["answer"]
    assert seen["resource"].startswith("# Everything Server")
    assert "Oslo" in seen["prompt"]
    assert seen["completion"] == ["Engineering"]


@pytest.mark.parametrize("revision", [OLDER, MODERN])
async def test_the_conformance_suite_passes_but_for_deprecated_features(serve, tmp_path, revision):
    program = [node_22(), node_program("conformance"), "server", "--requirements", revision, "-o", tmp_path / "checks"]
    async with Showcase() as server:
        gateway = await asyncio.to_thread(serve, mcp_servers={"showcase": {"url": server.url, "prefix": False}})
        command = [*program, "--url", f"{gateway.url}/mcp"]
        await asyncio.to_thread(subprocess.run, command, stdout=subprocess.DEVNULL, timeout=300)

    faults = {}
    for path in (tmp_path / "checks").glob("*/checks.json"):
        scenario = re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]
        checks = json.loads(path.read_text())
        faults[scenario] = [each.get("errorMessage") for each in checks if each["status"] in ("FAILURE", "WARNING")]
    assert len(faults) > 30
    failed = {name: each for name, each in faults.items() if each and not name.startswith(("tasks-", "sep-2640-"))}
    assert failed.keys() == DEPRECATED[revision], json.dumps(failed, indent=1)


@pytest.mark.parametrize(("transport", "mode"), [("http", "auto"), ("stdio", "legacy"), ("stdio", "auto")])
async def test_the_python_client_uses_server_everything(serve, model, tmp_path, transport, mode):
    user = User(name="Ann")
    if transport == "http":
        connection = connected(serve(mcp_servers=everything()), mode=mode, options=user.options)
    else:
        (tmp_path / "noisy.py").write_text("import gateway\nprint('No message.')\n@gateway.tool\ndef idle(): pass")
        config_file = write_config(tmp_path, model, {"mcp_servers": everything(), "plugins": ["noisy.py"]})
        connection = Client(StdioServerParameters(**toolway_mcp(config_file)), mode=mode, **user.options)
    seen = {"progress": []}

    async def on_progress(done, total, message):
        seen["progress"].append(done)

    async with connection as client:
        assert client.protocol_version == (OLDER if mode == "legacy" else MODERN)
        [seen["title"]] = [each.title for each in (await client.list_tools()).tools if each.name == "all__echo"]
        seen["echo"] = text(await client.call_tool("all__echo", {"message": "hi"}))
        weather = await client.call_tool("all__get-structured-content", {"location": "Chicago"})
        seen["structured"] = list(weather.structured_content)
        slowly = {"duration": 0.3, "steps": 3}
        await client.call_tool("all__trigger-long-running-operation", slowly, progress_callback=on_progress)
        seen["answer"] = str(await client.call_tool("all__trigger-elicitation-request"))
        seen["question"] = user.asked[0].message
        first, *_ = (await client.list_resources()).resources
        seen["resource"] = (await client.read_resource(first.uri)).contents[0].text
        seen["prompt"] = (await client.get_prompt("all__args-prompt", {"city": "Oslo"})).messages[0].content.text
        reference = types.PromptReference(name="all__completable-prompt")
        seen["completion"] = (await client.complete(reference, {"name": "department", "value": "E"})).completion.values

    check_tour(seen)


@pytest.mark.parametrize(("transport", "version"), [("http", MODERN), ("http", OLDER), ("stdio", OLDER)])
def test_the_typescript_client_uses_server_everything(serve, model, tmp_path, transport, version):
    if transport == "http":
        place = {"url": f"{serve(mcp_servers=everything()).url}/mcp"}
    else:
        place = toolway_mcp(write_config(tmp_path, model, {"mcp_servers": everything()}))

    seen = printed_by(typescript("tour", mode="auto" if version == MODERN else "legacy", **place))

    assert seen["version"] == version
    check_tour(seen)


def test_the_command_answers_a_bad_line_and_ends_with_its_input(model, tmp_path):
    program = toolway_mcp(write_config(tmp_path, model, {"agents": {"sums": {"tools": ["calc*"]}}}), "--agent", "sums")
    lines = f"not JSON\n{json.dumps(rpc('tools/list'))}\n"

    printed = subprocess.check_output([program["command"], *program["args"]], input=lines.encode(), timeout=120)

    refusal, listed = map(json.loads, printed.splitlines())
    assert refusal["error"]["code"] == types.PARSE_ERROR
    assert [each["name"] for each in listed["result"]["tools"]] == ["calculator"]


def test_a_typescript_client_that_gives_up_and_asks_again_is_refunded_once(serve):
    refunds = []

    @tool(approval=True)
    def refund(attempt: int) -> str:
        refunds.append(attempt)
        return "Refunded."

    gateway = serve(refund)
    client = typescript("retry", url=f"{gateway.url}/mcp")
    try:
        eventually(lambda: [each["arguments"]["attempt"] for each in gateway.approvals()] == [2])
        gateway.approve(*gateway.approvals())
    finally:
        answer = printed_by(client)

    assert (answer, refunds) == ("Refunded.", [2])


class Ide:
    """A client that is registered with the issuer, and knows nothing but the gateway's URL."""

    REDIRECT = "http://127.0.0.1/callback"

    def __init__(self, url):
        self.tokens = None
        metadata = OAuthClientMetadata(redirect_uris=[self.REDIRECT])
        self.auth = OAuthClientProvider(url, metadata, self, self.open_browser, self.come_back)

    async def open_browser(self, url):
        async with httpx2.AsyncClient(trust_env=False) as browser:
            self.returned = dict(parse_qsl(urlsplit((await browser.get(url)).headers["location"]).query))

    async def come_back(self):
        return AuthorizationCodeResult(**self.returned)

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        secret = {"client_secret": CLIENT_SECRET, "token_endpoint_auth_method": "client_secret_basic"}
        return OAuthClientInformationFull(client_id=CLIENT_ID, redirect_uris=[self.REDIRECT], **secret)


async def test_an_ide_that_has_only_our_url_signs_its_user_in_and_the_token_goes_no_further(serve, issuer):
    class Listening(Showcase):
        async def gate(self, scope, receive, send):
            heard.append(scope.get("headers"))
            await super().gate(scope, receive, send)

    heard = []
    async with Listening() as server:
        gateway = await asyncio.to_thread(
            serve,
            identity=issuer.settings,
            roles={"staff": {"groups": ["*"], "models": ["support"], "tools": ["s__test_simple_text", "calculator"]}},
            agents={"support": {"tools": ["s__*"]}},
            mcp_servers={"s": {"url": server.url}},
        )
        ide = Ide(f"{gateway.url}/mcp/support")
        async with (
            httpx2.AsyncClient(auth=ide.auth, trust_env=False, timeout=60) as http,
            Client(streamable_http_client(f"{gateway.url}/mcp/support", http_client=http)) as client,
        ):
            assert await names(client) == ["s__test_simple_text"]
            assert not (await client.call_tool("s__test_simple_text")).is_error

    assert server.calls == ["test_simple_text"]
    assert ide.tokens.access_token not in str(heard)


def test_each_refusal_says_where_to_sign_in(serve, issuer):
    gateway = serve(identity=issuer.settings, roles={"staff": {"groups": ["staff"]}}, public_url="https://gw.test/")
    where = 'resource_metadata="https://gw.test/.well-known/oauth-protected-resource/mcp"'

    def challenge(token):
        reply = gateway.using(token).http.post("/mcp", json=rpc("tools/list"), headers=ACCEPT)
        return reply.status_code, reply.headers.get("www-authenticate")

    assert challenge(None) == (401, f"Bearer {where}")
    assert challenge(issuer.token("ann", ["staff"], aud="another")) == (401, f'Bearer error="invalid_token", {where}')
    assert challenge(issuer.token("ann", [])) == (403, f'Bearer error="insufficient_scope", {where}')
    assert challenge(issuer.token("ann", ["staff"])) == (200, None)
    metadata = gateway.using(None).api("GET", "/.well-known/oauth-protected-resource/mcp")
    assert (metadata["resource"], metadata["authorization_servers"]) == ("https://gw.test/mcp", [issuer.url])
