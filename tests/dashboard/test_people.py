"""People sign in through the issuer, and everybody sees only their own pages."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from bs4 import BeautifulSoup

from gateway.dashboard import access
from gateway.store.users import account_of
from tests.support.background import eventually
from tests.support.issuer import STAFF
from tests.support.model import call, say

pytestmark = pytest.mark.slow

OPS = {"name": "ops", "key": "admin-secret-for-tests", "admin": True}
WEB = {"name": "web", "key": "web-secret-for-tests"}
ROLES = {
    "staff": STAFF | {"groups": ["staff"]},
    "finance": {"groups": ["finance"], "approver": ["pay"]},
    "security": {"groups": ["security"], "auditor": True},
}
OURS = {"x-toolway-dashboard": "1"}
OF_EVERY_PERSON = {"Connections", "API docs"}


@pytest.fixture
def start(shop, issuer):
    guarded = {"pay": {"approval": True}, "echo": {"approval": True}}
    return lambda: shop.open(identity=issuer.settings, roles=ROLES, keys=[OPS, WEB], tools=guarded)


def sign_in(gateway, issuer, name, *groups, place=""):
    issuer.at_the_browser = {"sub": name, "groups": groups}
    browser = gateway.using(None).http
    return browser, browser.get("/dashboard/authorize", params={"next": place}, follow_redirects=True)


def menu(page):
    names = [re.sub(r"\d", "", link.text).strip() for link in BeautifulSoup(page.text, "lxml").select("#menu a")]
    return [name for name in names if name not in OF_EVERY_PERSON]


def test_each_sees_only_their_pages(start, issuer):
    gateway = start()

    assert menu(sign_in(gateway, issuer, "alice", "staff")[1]) == ["Playground"]
    assert menu(sign_in(gateway, issuer, "fred", "finance")[1]) == ["Approvals"]
    auditor, page = sign_in(gateway, issuer, "sue", "security", place="/audit?tool=a%26b")
    assert menu(page) == ["Traffic", "Requests", "Spend", "Audit"]
    assert [each.text for each in BeautifulSoup(page.text, "lxml").select("#menu p")] == ["Monitor", "Access"]
    assert page.url.raw_path == b"/dashboard/audit?tool=a%26b"
    assert auditor.get("/dashboard", follow_redirects=True).url.path == "/dashboard/traffic"
    assert "Go to your pages" in auditor.get("/dashboard/keys").text
    web = gateway.using(None).http.post("/dashboard/sign-in", data={"key": WEB["key"]}, follow_redirects=True)
    assert menu(web) == ["Playground"]
    browser, page = sign_in(gateway, issuer, "guest", "visitors")
    assert (page.status_code, access.COOKIE in browser.cookies) == (403, False)
    assert "no group that has a role" in page.text


def test_the_playground_reaches_nobody_elses_session(start, issuer, model):
    gateway = start()
    model.will(say("For ops"), say("For alice"))
    gateway.chat("Hi", session="s1")
    gateway.using(issuer.token("alice", ["staff"])).chat("Hi", session="s1")
    alice, page = sign_in(gateway, issuer, "alice", "staff")
    bob, _ = sign_in(gateway, issuer, "bob", "staff")
    hers = BeautifulSoup(page.text, "lxml").select_one("#chat")["data-key"]

    assert "For alice" in alice.get("/dashboard/api/sessions/s1/chat", params={"key": hers}).text
    for key in (hers, "ops"):
        query = {"session": "s1", "key": key}
        assert bob.get("/dashboard/playground", params=query).status_code == 403
        assert bob.get("/dashboard/api/sessions/s1/chat", params={"key": key}).status_code == 403
        body = {"model": "agent", "input": "Hi"}
        assert bob.post(f"/dashboard/playground/responses?key={key}", json=body, headers=OURS).status_code == 403
    assert "For alice" in gateway.http.get("/dashboard/session", params={"id": "s1", "key": hers}).text


def test_an_approver_sees_their_tools_and_cannot_approve_their_own_call(start, issuer, shop):
    gateway = start()
    fred = gateway.using(issuer.token("fred", ["staff", "finance"]))
    own, _ = sign_in(gateway, issuer, "fred", "finance")
    other, _ = sign_in(gateway, issuer, "gail", "finance")

    def buttons(browser):
        page = BeautifulSoup(browser.get("/dashboard/approvals").text, "lxml")
        return {
            card.code.text: [each.text for each in card.select("button")] for card in page.select("#approvals form")
        }

    with ThreadPoolExecutor() as pool:
        for name in ("pay", "echo"):
            pool.submit(fred.call_tool, name)
        eventually(lambda: len(gateway.approvals()) == 2)
        shown = buttons(own), buttons(other)
        for approval in gateway.approvals():
            other.post(f"/dashboard/api/approvals/{approval['id']}", json={"approve": True}, headers=OURS)
        [left] = gateway.approvals()
        gateway.approve(left)

    assert shown == ({"pay": ["Refuse"]}, {"pay": ["Refuse", "Approve"]})
    assert (left["tool_name"], shop.paid) == ("echo", [1])
    decisions = gateway.api("GET", "/api/audit?kind=decision&tool=pay")["events"]
    assert [(each["key"], each["user"], each["approver"]) for each in decisions] == [("identity", "fred", "gail")]


def test_the_timeline_of_a_persons_session_says_who_decided_their_call(start, issuer, model):
    gateway = start()
    accounts = {}
    for name in ("alice", "bob"):
        model.will(call("pay"), say("Done"))
        person = gateway.using(issuer.token(name, ["staff"]))
        with ThreadPoolExecutor() as pool:
            turn = pool.submit(person.chat, "Pay", mode="auto", session="s1")
            [approval] = eventually(gateway.approvals)
            gateway.api("POST", f"/api/approvals/{approval['id']}", {"approve": False, "reason": f"Not for {name}"})
            turn.result()
        accounts[name] = account_of("identity", name)

    for name, account in accounts.items():
        page = gateway.http.get("/dashboard/session", params={"id": "s1", "key": account})
        [decision] = BeautifulSoup(page.text, "lxml").select(".waited")
        assert f"Refused by ops: Not for {name}" in " ".join(decision.text.split())


def test_a_code_works_once_and_only_in_the_browser_that_asked_for_it(start, issuer):
    gateway = start()
    issuer.at_the_browser = {"sub": "alice", "groups": ["staff"]}
    browser, other = gateway.using(None).http, gateway.using(None).http
    back = browser.get(browser.get("/dashboard/authorize").headers["location"]).headers["location"]
    other_state = httpx.URL(other.get("/dashboard/authorize").headers["location"]).params["state"]

    assert gateway.using(None).http.get(back).status_code == 401
    assert other.get(back).status_code == 401
    assert browser.get(back).status_code == 303
    assert "invalid_grant" in browser.get(back).text
    fresh = browser.get(browser.get("/dashboard/authorize").headers["location"]).headers["location"]
    assert "invalid_grant" in other.get(httpx.URL(fresh).copy_set_param("state", other_state)).text
    assert "access_denied" in other.get(f"/dashboard/callback?state={other_state}&error=access_denied").text
    for wrong in ({"nonce": "another"}, {"aud": "another"}, {"azp": "another"}):
        issuer.at_the_browser = {"sub": "alice", "groups": ["staff"]} | wrong
        assert other.get("/dashboard/authorize", follow_redirects=True).status_code == 401
    assert access.COOKIE not in other.cookies


def test_a_sign_in_works_on_a_replica_and_while_the_issuer_is_away_until_it_is_ended(start, issuer):
    first, second = start(), start()
    browser, _ = sign_in(first, issuer, "alice", "staff")
    copied = {"cookie": f"{access.COOKIE}={browser.cookies[access.COOKIE]}"}
    issuer.is_away = True

    def status():
        return second.using(None).http.get("/dashboard/playground", headers=copied).status_code

    _, refusal = sign_in(first, issuer, "bob", "staff")
    assert (refusal.status_code, "is not available" in refusal.text) == (503, True)
    assert status() == 200
    second.kit.access.keyring.replace_roles({})
    assert status() == 403
    browser.post("/dashboard/sign-out")
    assert status() == 401
