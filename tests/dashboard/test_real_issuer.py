"""npm's oidc-provider signs a person in, in Chromium."""

import base64
import hashlib
import subprocess

import httpx
import pytest

from tests.support.browser import button
from tests.support.model import call, say
from tests.support.node import node_folder

pytestmark = pytest.mark.slow

ROLES = {
    "staff": {"groups": ["staff"], "models": ["support"], "tools": ["calculator"]},
    "security": {"groups": ["security"], "auditor": True},
}


@pytest.fixture
def company(serve):
    """A gateway, and the URL of its issuer. Each needs the other's address."""
    with subprocess.Popen(
        ["node", "issuer.js"], cwd=node_folder(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as node:
        try:
            lines = map(str.strip, node.stdout)
            url = next(line for line in lines if line.startswith("http://"))
            client = {"client_id": "dashboard", "client_secret": "a secret: with+odd/characters"}
            identity = {"issuer": url, "audience": "toolway", **client}
            gateway = serve(identity=identity, roles=ROLES, agents={"support": {}})
            print(gateway.url, file=node.stdin, flush=True)
            assert "ready" in lines
            yield gateway, url
        finally:
            node.kill()


def access_token(page, issuer, gateway):
    """As an application of the company's would get it, from a browser that the issuer knows."""
    verifier = "v" * 43
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
    client = {"client_id": "app", "redirect_uri": f"{gateway.url}/health"}
    asked = {"response_type": "code", "scope": "openid chat", "resource": "urn:example:toolway"}
    proof = {"code_challenge": challenge, "code_challenge_method": "S256"}
    page.goto(str(httpx.URL(f"{issuer}/auth", params=client | asked | proof)))
    button(page, "Continue").click()
    page.wait_for_url(f"{gateway.url}/health?*")
    form = client | {"grant_type": "authorization_code", "code_verifier": verifier}
    form["code"] = httpx.URL(page.url).params["code"]
    return httpx.post(f"{issuer}/token", data=form, trust_env=False).json()["access_token"]


def test_a_person_signs_in_and_their_token_calls_an_agent(company, model, new_page, expect):
    gateway, issuer = company
    model.will(say("Hello, Sue"), call("calculator", expression="6*7"), say("It is 42"))
    page = new_page(f"{gateway.url}/dashboard/playground")

    page.get_by_role("link", name="Sign in with your company account").click()
    page.get_by_placeholder("Enter any login").fill("sue")
    page.get_by_placeholder("and password").fill("any")
    button(page, "Sign-in").click()
    button(page, "Continue").click()

    expect(page.locator("h1")).to_have_text("Playground")
    expect(page.locator("#menu")).to_contain_text("Audit")
    expect(page.locator("#menu")).not_to_contain_text("Keys")
    page.get_by_label("Message").fill("Hi")
    button(page, "Send").click()
    expect(page.locator("#chat")).to_contain_text("Hello, Sue")

    sue = gateway.using(access_token(page, issuer, gateway))
    reply = sue.openai.chat.completions.create(model="support", messages=[{"role": "user", "content": "6 times 7?"}])
    assert reply.choices[0].message.content == "It is 42"

    page.goto(f"{gateway.url}/dashboard/audit")
    expect(page.get_by_role("row").filter(has_text="calculator")).to_contain_text("sue")
    button(page, "Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in to Toolway")
