"""Each user's own sign-in to an MCP server."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import httpx2
import pytest
from mcp.client.oauth import OAuthError
from mcp.shared.auth import OAuthClientInformationFull

from gateway.executor import sign_ins
from gateway.tools.mcp.guard import GuardedTransport
from tests.support.background import eventually
from tests.support.issuer import STAFF
from tests.support.mcp_clients import User, connected, text
from tests.support.model import call, say
from tests.support.wire import post_message, post_response
from tests.tools.mcp.tracker import serving_tracker

pytestmark = pytest.mark.slow

KEYS = [{"name": "web", "key": "web-secret-for-tests"}, {"name": "other", "key": "other-secret-for-tests"}]
ANN = {"x-user-id": "ann"}


@pytest.fixture
def tracker():
    with serving_tracker() as server:
        yield server


@pytest.fixture
def start(serve, tracker):
    return lambda oauth=True, **more: serve(mcp_servers={"t": {"url": tracker.url, "oauth": oauth}}, **more)


@pytest.fixture
def browser():
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as client:
        yield client


def whoami(gateway, user="ann"):
    return gateway.call_tool("t__whoami", headers={"x-user-id": user} if user else {})


def link_for(gateway, user="ann"):
    [link] = whoami(gateway, user)["sign_in"]
    return link["url"]


def sign_in(browser, link, account):
    return browser.post(browser.post(link).url, data={"account": account})


def listed_to(gateway, user):
    tools = gateway.http.get("/api/tools", headers={"x-user-id": user}).json()["tools"]
    return {each["name"] for each in tools if each["name"].startswith("t__")}


def test_a_user_signs_in_once_and_has_their_own_tools_and_account(start, tracker, browser, tmp_path):
    gateway = start(keys=KEYS)
    refused = whoami(gateway)
    assert "must sign in to t first" in refused["formatted"]
    assert "http" not in refused["formatted"]
    assert listed_to(gateway, "ann") == {"t__sign_in"}

    assert "Connected to t" in sign_in(browser, refused["sign_in"][0]["url"], "anna").text

    assert whoami(gateway)["result"]["data"] == {"account": "anna", "token": "[redacted]"}
    assert listed_to(gateway, "ann") == {"t__whoami", "t__diary_of_anna"}
    assert listed_to(gateway, "bob") == listed_to(gateway.using("other-secret-for-tests"), "ann") == {"t__sign_in"}
    assert "names no user" in whoami(gateway, None)["result"]["error"]
    assert gateway.api("GET", "/api/users/ann/credentials") == {"credentials": []}
    gateway.stop()
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(token.encode() in stored for token in [*tracker.access, *tracker.refresh])
    assert whoami(start(keys=KEYS))["result"]["data"]["account"] == "anna"


def test_a_link_names_its_user_works_once_and_ends_only_in_the_browser_that_followed_it(start, browser, monkeypatch):
    gateway = start(keys=KEYS)
    link = link_for(gateway, "<ann>")

    page = browser.get(link).text
    assert all(words in page for words in ("&lt;ann&gt;", "<strong>web</strong>", "Connect to t"))
    assert browser.post(link, headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert browser.get(link[:-8]).status_code == 403
    login = browser.post(link).url
    assert "has been used" in browser.post(link).text

    with httpx.Client(follow_redirects=True, trust_env=False) as another:
        assert "not begun in this browser" in another.post(login, data={"account": "victim"}).text
    assert "Access was refused" in sign_in(browser, link_for(gateway, "<ann>"), "").text
    monkeypatch.setattr(sign_ins, "LINK_SECONDS", -1)
    assert "has expired" in browser.get(link_for(gateway, "<ann>")).text


def test_a_persons_link_needs_a_browser_that_is_signed_in_as_them(start, issuer, browser):
    app = {"name": "web", "key": "web-secret-for-tests", "identity_users": True}
    gateway = start(identity=issuer.settings, roles={"staff": STAFF | {"tools": ["t__*"]}}, keys=[app])
    alice = gateway.using(issuer.token("alice"))
    links = [link_for(alice, None), link_for(gateway, "alice")]

    assert [browser.post(link).status_code for link in links] == [401, 401]
    issuer.at_the_browser = {"sub": "bob", "groups": []}
    browser.get(f"{gateway.url}/dashboard/authorize")
    assert [browser.post(link).status_code for link in links] == [403, 403]
    issuer.at_the_browser = {"sub": "alice", "groups": []}
    browser.get(f"{gateway.url}/dashboard/authorize")
    sign_in(browser, links[0], "alice-at-t")

    assert whoami(alice, None)["result"]["data"] == whoami(gateway, "alice")["result"]["data"]
    assert whoami(gateway.using(issuer.token("bob")), None)["sign_in"]

    assert gateway.kit.mcp.status()[0].connections == 2
    alice.api("DELETE", "/api/users/alice/connections/t")
    assert gateway.kit.mcp.status()[0].connections == 0
    assert whoami(gateway, "alice")["sign_in"]


def test_replicas_refresh_once_and_a_grant_that_has_ended_asks_again(start, tracker, browser, redis_url):
    replicas = [start(redis_url=redis_url, secret_key="0" * 64) for _ in range(2)]
    sign_in(browser, link_for(replicas[0]), "anna")
    assert [listed_to(each, "ann") for each in replicas] == [{"t__whoami", "t__diary_of_anna"}] * 2

    tracker.expire_access_tokens()
    with ThreadPoolExecutor(8) as threads:
        results = [each["result"]["data"] for each in threads.map(whoami, replicas * 4)]

    assert results == [{"account": "anna", "token": "[redacted]"}] * 8
    assert len(tracker.refreshes) == 1
    tracker.expire_access_tokens()
    tracker.refresh.clear()
    sign_in(browser, link_for(replicas[1]), "anne")
    assert listed_to(replicas[0], "ann") == {"t__whoami", "t__diary_of_anne"}


def test_a_call_that_needs_more_scopes_gets_a_link_that_asks_for_them(start, tracker, browser):
    gateway = start()
    sign_in(browser, link_for(gateway), "anna")
    tracker.wants_scope = "write"

    sign_in(browser, link_for(gateway), "anna")

    assert whoami(gateway)["result"]["success"]
    assert tracker.calls == ["anna"]


def test_a_configured_client_is_used_with_its_scopes_and_a_redirect_uri_that_is_known_beforehand(
    start, tracker, browser
):
    client = {"client_id": "ours", "client_secret": "the-clients-secret"}
    gateway = start(client | {"scopes": ["read", "write"]})
    tracker.clients["ours"] = OAuthClientInformationFull(
        **client,
        redirect_uris=[f"{gateway.url}/dashboard/connect/t/callback"],
        scope="read write",
        token_endpoint_auth_method="client_secret_post",
    )

    sign_in(browser, link_for(gateway), "anna")

    assert whoami(gateway)["result"]["success"]
    assert [(each.client_id, each.scopes) for each in tracker.access.values()] == [("ours", ["read", "write"])]
    assert list(tracker.clients) == ["ours"]

    gateway.stop()
    gateway = start(client)
    with serving_tracker() as another:
        tracker.names_issuer = another.issuer
        refused = browser.post(link_for(gateway, "bob"))
    assert (refused.status_code, refused.history) == (502, [])


def test_a_background_run_waits_for_the_sign_in_even_over_a_restart(start, model, browser):
    gateway = start(tools={"t__whoami": {"approval": True}})
    model.will(call("t__sign_in"), call("t__diary_of_anna"), say("Done."))
    path = f"/v1/responses/{post_response(gateway, model='agent', background=True, headers=ANN).json()['id']}"

    waiting = eventually(lambda: gateway.api("GET", path, headers=ANN)["gateway"].get("sign_in"))
    old_url = gateway.url
    gateway.stop()
    gateway = start()
    sign_in(browser, waiting[0]["url"].replace(old_url, gateway.url), "anna")

    eventually(lambda: gateway.api("GET", path, headers=ANN)["status"] == "completed")
    assert json.loads(model.last.texts[-1])["account"] == "anna"
    assert "ticket" not in json.dumps(model.requests)


def test_a_background_run_goes_on_without_a_sign_in_that_does_not_come(start, model):
    gateway = start(approvals={"timeout": 0.2})
    model.will(call("t__whoami"), say("Please sign in."))
    path = f"/v1/responses/{post_response(gateway, model='agent', background=True, headers=ANN).json()['id']}"

    eventually(lambda: gateway.api("GET", path, headers=ANN)["status"] == "completed")

    assert "must sign in" in model.last.texts[-1]


@pytest.mark.anyio
async def test_discovery_reaches_a_private_address_only_where_the_operator_has_allowed_it(tracker):
    async def status(configured, allow_hosts=()):
        async with httpx2.AsyncClient(transport=GuardedTransport([configured], allow_hosts)) as client:
            by_name = tracker.issuer.replace("127.0.0.1", "localhost")
            return (await client.get(f"{by_name}/.well-known/oauth-authorization-server")).status_code

    with pytest.raises(OAuthError, match="private address"):
        await status("https://mcp.invalid/mcp")
    assert await status("https://mcp.invalid/mcp", ["127.0.0.1"]) == 200
    assert await status(tracker.url) == 200


def test_every_api_gives_the_client_the_link_and_none_gives_it_to_the_model(start, model):
    gateway = start(tools={"t__*": {"approval": True}})
    for _ in range(4):
        model.will(call("t__whoami") + call("t__sign_in"), say("Please sign in."))

    reports = [
        gateway.chat("Hi", mode="auto", session="s1", headers=ANN).gateway,
        gateway.chat("Hi", mode="auto", session="s1", headers=ANN, stream=True).gateway,
        post_response(gateway, model="agent", headers=ANN).json()["gateway"],
        post_message(gateway, model="agent", headers=ANN).json()["gateway"],
    ]

    for report in reports:
        [link] = report["sign_in"]
        assert link["server"] == "t"
        assert link["url"].startswith(f"{gateway.url}/dashboard/connect?ticket=")
    assert "must sign in" in model.last.texts[-1]
    assert "ticket" not in json.dumps([model.requests, gateway.entries("s1")])


def test_an_application_connects_and_disconnects_its_own_users(start, tracker, browser):
    gateway = start(keys=[KEYS[0], KEYS[1] | {"tools": ["calculator"]}])
    other = gateway.using("other-secret-for-tests")
    path = "/api/users/acme%2Fann/connections"

    sign_in(browser, gateway.api("POST", f"{path}/t")["url"], "anna")

    assert gateway.api("GET", path)["connections"] == [{"server": "t", "connected": True, "scopes": ["read"]}]
    assert other.api("GET", path)["connections"] == []
    assert other.http.post(f"{path}/t").status_code == gateway.http.post(f"{path}/x").status_code == 404
    assert whoami(gateway, "acme/ann")["result"]["success"]
    assert gateway.api("DELETE", f"{path}/t") == {"server": "t", "revoked": True, "deleted": True}
    assert (tracker.refresh, gateway.kit.mcp.status()[0].connections) == ({}, 0)
    assert whoami(gateway, "acme/ann")["sign_in"]


def test_tokens_outlast_a_change_of_the_secret_key(start, browser):
    old, new = "0" * 64, "1" * 64
    gateway = start(secret_key=old)
    sign_in(browser, link_for(gateway), "anna")
    gateway.stop()
    gateway = start(secret_key=f"{new},{old}")
    gateway.run(gateway.kit.executor.credentials.reencrypt())
    gateway.stop()

    assert whoami(start(secret_key=new))["result"]["success"]


def test_erasing_a_user_ends_their_tokens_links_and_connections_on_every_replica(start, browser, redis_url):
    first, second = (start(redis_url=redis_url, secret_key="0" * 64) for _ in range(2))
    unused = link_for(first)
    sign_in(browser, link_for(first), "anna")
    assert whoami(second)["result"]["success"]

    first.api("DELETE", "/api/users/ann")

    eventually(lambda: second.kit.mcp.status()[0].connections == 0)
    assert browser.get(unused).status_code == 403
    assert first.run(first.kit.executor.credentials.census()).total == 0
    assert whoami(second)["sign_in"]


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_over_mcp_the_link_goes_to_the_user_and_not_into_the_text(start, browser, mode):
    user = User()
    async with connected(start(), mode=mode, options=user.options, x_user_id="ann") as client:
        refused = await client.call_tool("t__whoami")
        [question] = user.asked
        assert refused.meta["toolway/sign_in"] == [{"server": "t", "url": question.url}]
        assert "http" not in text(refused)

        sign_in(browser, question.url, "anna")

        assert "anna" in text(await client.call_tool("t__whoami"))
