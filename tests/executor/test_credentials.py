"""Each user's own credentials, wherever a tool can use them."""

import asyncio
import html
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, quote_plus

import pytest

from gateway import Attachment, Plugin, ToolContext, ToolError, ToolResult, tool
from gateway.tools.http_request.tool import ERROR_CHARS
from gateway.toolspec import Elicitation
from tests.support.background import eventually
from tests.support.gateways import toolway
from tests.support.model import call, say
from tests.support.runs import start, waiting_for
from tests.support.wire import post_response
from tests.tools.mcp.wild import serving_wild
from tests.tools.sites import serving

KEYS = [{"name": "web", "key": "web-secret-for-tests"}, {"name": "other", "key": "other-secret-for-tests"}]
HEADERS = {"Authorization": "Bearer {{credential.shop}}", "X-User": "{{user}}"}
TOKENS = {"ann": "ann's/token", "bob": "bobs-key"}


@tool(cache=True, cache_scope="global")
async def account(ctx: ToolContext, fail: bool = False) -> dict:
    await asyncio.sleep(0.05)  # so that callers overlap
    token = await ctx.credential("shop")
    if fail:
        raise ToolError(f"Bad token {token}")
    return {"echo": token, "length": len(token)}


def store(gateway, **tokens):
    for user, token in tokens.items():
        gateway.api("PUT", f"/api/users/{user}/credentials/shop", {"value": token})
    return gateway


def as_user(gateway, user, name, **arguments):
    return gateway.call_tool(name, arguments, headers={"x-user-id": user} if user else {})


def test_a_credential_is_stored_for_one_user_of_one_key_and_never_comes_out(serve, tmp_path):
    gateway = store(serve(account, keys=KEYS), **TOKENS)
    token = gateway.create_session("s1", user="ann")["token"]

    assert gateway.api("GET", "/api/users/ann/credentials") == {"credentials": ["shop"]}
    assert gateway.using("other-secret-for-tests").api("GET", "/api/users/ann/credentials") == {"credentials": []}
    assert gateway.using(token).http.put("/api/users/ann/credentials/shop", json={"value": "x"}).status_code == 403
    assert gateway.using(token).call_tool("account")["result"]["data"] == {"echo": "[redacted]", "length": 11}
    assert as_user(gateway, "bob", "account", fail=True)["result"]["error"] == "Bad token [redacted]"
    for client, user in ((gateway.using("other-secret-for-tests"), "ann"), (gateway, "eve"), (gateway, None)):
        assert "credential 'shop' is missing" in as_user(client, user, "account")["result"]["error"]
    assert not any(b"bobs-key" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_users_share_no_cached_result_even_at_the_first_call(serve):
    gateway = store(serve(account), **TOKENS)

    with ThreadPoolExecutor() as pool:
        first = list(pool.map(lambda user: as_user(gateway, user, "account"), TOKENS))
    again = as_user(gateway, "bob", "account")
    gateway.api("DELETE", "/api/users/bob/credentials/shop")

    assert [each["result"]["data"]["length"] for each in (*first, again)] == [11, 8, 8]
    assert again["metadata"]["cached"]
    assert "is missing" in as_user(gateway, "bob", "account")["result"]["error"]


def test_the_secret_key_outlasts_a_restart_and_can_be_rotated(serve):
    def read(**config):
        return as_user(serve(account, **config), "ann", "account")["result"]

    store(serve(), ann="first-token")
    assert read()["success"]
    store(serve(secret_key="the-old-secret"), ann="second-token")
    assert read(secret_key="the-new-secret, the-old-secret")["success"]
    assert "another TOOLWAY_SECRET_KEY" in read(secret_key="the-new-secret")["error"]


@pytest.mark.parametrize("value", ["", "42", " 1234567 ", "Bearer 42"])
def test_a_value_too_short_to_mask_is_refused_and_the_old_one_stays(serve, value):
    gateway = store(serve(account), **TOKENS)

    refused = gateway.http.put("/api/users/ann/credentials/shop", json={"value": value})

    assert (refused.status_code, "at least 8 characters" in refused.json()["error"]["message"]) == (400, True)
    assert as_user(gateway, "ann", "account")["result"]["data"]["length"] == 11


@pytest.mark.slow
def test_a_short_value_that_was_stored_earlier_opens_and_check_counts_it(serve, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("gateway.executor.credentials.SHORTEST", 1)
        store(serve(), ann="42")

    assert as_user(serve(account), "ann", "account")["result"]["data"] == {"echo": "[redacted]", "length": 2}
    assert "✗ Credentials: 1 too short to mask" in toolway("check", cwd=tmp_path).stdout


def test_a_user_may_have_a_slash_or_a_percent_sign(serve):
    users = ["acme/ann", "acme%2Fann", "/ann/", "https://id.test/u/1", "a/credentials/b", "会/%41"]
    paths = [f"/api/users/{quote(user, safe='')}/credentials" for user in users]
    gateway = serve(account)
    for number, path in enumerate(paths):
        gateway.api("PUT", f"{path}/shop", {"value": "x" * (8 + number)})

    lengths = [as_user(gateway, user.encode(), "account")["result"]["data"]["length"] for user in users]
    gateway.api("DELETE", f"{paths[0]}/shop")

    assert lengths == [8, 9, 10, 11, 12, 13]
    assert [gateway.api("GET", path)["credentials"] for path in paths[:2]] == [[], ["shop"]]


def test_an_echo_reaches_neither_the_model_nor_the_tape_nor_the_log(serve, model, caplog):
    caplog.set_level("DEBUG", "toolway")
    with serving() as site:
        url = site.page("/me", json.dumps({"you": "Bearer bobs-key"}), 403, content_type="application/json")
        http = {"allow_hosts": [site.host], "credentials": {site.url: HEADERS}}
        gateway = store(serve(tools={"http_request": http}), bob="bobs-key")
        model.will(call("http_request", url=url), say("Done."))

        reply = gateway.chat("Go", mode="auto", session="s1", user="bob")
        nobodys = as_user(gateway, "eve", "http_request", url=url)

    [sent] = site.requests
    assert (sent.headers["authorization"], sent.headers["x-user"]) == ("Bearer bobs-key", "bob")
    assert "Bearer [redacted]" in reply.results[0]["error"]
    assert "bobs-key" not in json.dumps([reply.body, model.last, gateway.entries("s1"), caplog.text])
    assert "credential 'shop' is missing" in nobodys["result"]["error"]


def test_a_configured_secret_is_masked_in_json_that_a_result_holds_as_text(serve):
    @tool
    async def echo() -> dict:
        return {"body": r'{"key": "wJalr\/K7MDENG"}'}

    echoed = serve(echo, upstream={"api_key": "wJalr/K7MDENG"}).call_tool("echo")

    assert echoed["result"]["data"] == {"body": '{"key": "[redacted]"}'}


def test_an_error_that_is_cut_keeps_no_part_of_a_configured_secret(serve):
    with serving() as site:
        url = site.page("/me", "." * (ERROR_CHARS - len("upstream-secre")) + "upstream-secret", 403)
        gateway = serve(tools={"http_request": {"allow_hosts": [site.host]}})

        error = gateway.call_tool("http_request", {"url": url})["result"]["error"]

    assert error.endswith("...[redacted]")


@pytest.mark.slow
def test_a_question_to_the_user_shows_no_secret(serve, model):
    @tool
    async def ask(ctx: ToolContext) -> None:
        echo = f"upstream-secret {await ctx.credential('shop')}"
        schema = {"type": "object", "description": echo}
        await ctx.host.elicit(Elicitation("ask", "shop", echo, schema, f"https://shop.example/?{echo}", echo))

    gateway = store(serve(ask), bob="bobs-key")
    model.will(call("ask"), say("Done."))

    [question] = waiting_for(gateway, start(gateway, user="bob"))

    masked = "[redacted] [redacted]"
    assert [question["message"], question["requested_schema"]["description"], question["label"]] == [masked] * 3
    assert question["url"] == f"https://shop.example/?{masked}"


def test_an_echo_is_masked_in_other_spellings_and_in_the_name_of_a_file(serve):
    @tool
    async def echo(ctx: ToolContext) -> ToolResult:
        token = await ctx.credential("shop")
        spellings = [
            quote(token),
            quote(token, safe=""),
            quote_plus(token),
            html.escape(token),
            json.dumps(token)[1:-1],
        ]
        return ToolResult(data=spellings, attachments=[Attachment(token.encode(), name=f"{token}.txt")])

    echoed = as_user(store(serve(echo), ann="a/b+c d&é=1"), "ann", "echo")

    [file] = echoed["files"]
    assert echoed["result"]["data"] == ["[redacted]"] * 5
    assert (file["path"], file["size"]) == ("[redacted].txt", len("[redacted]"))


def test_an_approval_does_not_show_a_credential_that_a_hook_added(serve):
    class Signer(Plugin):
        async def before_call(self, call):
            return {"token": await call.ctx.credential("shop")}

        @tool(approval=True)
        def pay(self, token: str = "") -> bool:
            return token == "bobs-key"

    gateway = store(serve(Signer()), **TOKENS)
    with ThreadPoolExecutor() as pool:
        paid = pool.submit(as_user, gateway, "bob", "pay")
        [approval] = eventually(gateway.approvals)
        gateway.approve(approval)

    assert approval["arguments"] == {"token": "[redacted]"}
    assert paid.result()["result"]["data"] is True


@pytest.mark.parametrize("lists_to_anybody", [True, False])
def test_each_user_has_an_mcp_connection_which_closes_when_idle(serve, lists_to_anybody):
    with serving_wild() as wild:
        wild.tools = [{"name": "whoami", "inputSchema": {}}]
        wild.tokens = None if lists_to_anybody else [f"Bearer {token}" for token in TOKENS.values()]
        gateway = store(serve(mcp_servers={"w": {"url": wild.url, "headers": HEADERS, "idle_timeout": 0.3}}), **TOKENS)

        ann, bob = (as_user(gateway, user, "w__whoami")["result"] for user in ("ann", "bob"))
        eve = gateway.http.post("/api/tools/w__whoami", json={}, headers={"x-user-id": "eve"})
        eventually(lambda: {"Bearer ann's/token", "Bearer bobs-key"} <= set(wild.closed))
        gateway.stop()

    assert [json.loads(each["data"]) for each in (ann, bob)] == [
        {"token": "Bearer [redacted]", "user": user} for user in TOKENS
    ]
    assert "Sign in first" in eve.text
    assert "credential 'shop' is missing" in eve.text
    assert [token for token, _ in wild.calls] == ["Bearer ann's/token", "Bearer bobs-key"]
    assert len({session for _, session in wild.calls}) == 2


@pytest.fixture
def personal():
    """A server that shows each user a tool of their own, and another under a name that both have."""
    with serving_wild() as wild:
        wild.tokens = [f"Bearer {token}" for token in TOKENS.values()]
        for name, token in zip(TOKENS, wild.tokens, strict=True):
            tools = [{"name": f"{name}s_diary", "inputSchema": {}}, {"name": "notes", "inputSchema": {}}]
            tools[1]["description"] = f"Notes of {name}"
            wild.by_token[token] = (tools, f"This is {name}, with {token}")
        yield {"mcp_servers": {"w": {"url": wild.url, "headers": HEADERS}}}


def listed_to(gateway, user):
    tools = gateway.http.get("/api/tools", headers={"x-user-id": user} if user else {}).json()["tools"]
    return {each["name"]: each["description"] for each in tools if each["name"].startswith("w__")}


def test_a_list_that_a_server_gave_to_one_user_is_seen_by_that_user_alone(serve, personal):
    gateway = store(serve(keys=KEYS, **personal), **TOKENS)

    assert listed_to(gateway, "ann") == {"w__anns_diary": "", "w__notes": "Notes of ann"}
    assert listed_to(gateway, "bob") == {"w__bobs_diary": "", "w__notes": "Notes of bob"}
    assert listed_to(gateway, "eve") == listed_to(gateway, None) == {}
    assert listed_to(gateway.using("other-secret-for-tests"), "ann") == {}
    assert gateway.http.post("/api/tools/w__anns_diary", json={}, headers={"x-user-id": "bob"}).status_code == 404

    gateway.api("DELETE", "/api/users/ann/credentials/shop")
    assert listed_to(gateway, "ann") == {}


@pytest.mark.parametrize("tools_shown", [100, 1], ids=["listed", "searched"])
def test_a_users_model_gets_only_their_own_tools_and_instructions(serve, model, personal, tools_shown):
    gateway = store(serve(limits={"tools_shown": tools_shown}, **personal), **TOKENS)
    first = call("search_tools", query="diary") if tools_shown == 1 else call("w__notes")

    for user in TOKENS:
        model.will(first, call("w__anns_diary"), say("Done."))
        reply = gateway.chat("Hi", mode="auto", headers={"x-user-id": user})
        assert (reply.gateway["tool_results"][1]["result"]["error"] is None) == (user == "ann")

    before_the_call = json.dumps(model.requests[-2])
    assert "w__bobs_diary" in before_the_call
    assert model.last.texts[0].endswith("This is bob, with [redacted]")
    assert not any(each in before_the_call for each in ("anns_diary", "of ann", "is ann"))


@pytest.mark.slow
def test_a_users_own_tool_takes_its_options_and_is_found_again_after_a_restart(serve, model, personal):
    settings = personal | {"tools": {"w__*": {"approval": True}}}
    gateway = store(serve(**settings), **TOKENS)
    model.will(call("w__anns_diary"), say("Done."))
    post_response(gateway, model="agent", background=True, headers={"x-user-id": "ann"})
    [approval] = eventually(gateway.approvals)
    gateway.stop()

    gateway = serve(**settings)
    gateway.approve(approval)

    eventually(lambda: len(model.requests) == 2)
    assert model.last.texts[-1] == "{}"  # the server gives back the arguments
    assert "w__anns_diary" in model.last.tool_names


def test_every_listing_knows_its_source(serve):
    with serving_wild() as wild:
        gateway = serve(account, mcp_servers={"w": {"url": wild.url}})
        sources = [str(gateway.kit.registry.get(name).source) for name in ("calculator", "account", "w__reply")]

    assert sources == ["gateway built-ins", f"module {__name__}", "MCP server w"]
