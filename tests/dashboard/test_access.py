import re
from urllib.parse import urljoin

import httpx
import pytest
from bs4 import BeautifulSoup

from gateway import Config, build
from gateway.config import KeySettings
from gateway.dashboard import access
from tests.support.model import say

OPS = {"name": "ops", "key": "admin-secret-for-tests", "admin": True}
KEYS = [OPS, {"name": "web", "key": "web-secret-for-tests", "models": []}]
PAGES = ["", "/traffic", "/tools", "/sessions", "/approvals", "/knowledge", "/playground"]
OURS = {"x-toolway-dashboard": "1"}


def sign_in(gateway, key="admin-secret-for-tests", **options):
    """A client with a cookie jar and no key, and the reply to its sign-in."""
    browser = gateway.using(None).http
    return browser, browser.post("/dashboard/sign-in", data={"key": key}, **options)


def test_every_page_needs_a_key_with_the_right_to_it(serve):
    gateway = serve(keys=KEYS)
    token = gateway.create_session("s1")["token"]

    for key, status in [
        (None, 401),
        ("wrong", 401),
        ("web-secret-for-tests", 403),
        (token, 403),
        ("admin-secret-for-tests", 200),
    ]:
        client = gateway.using(key).http
        for page in PAGES:
            response = client.get(f"/dashboard{page}")
            assert (response.status_code, 'type="password"' in response.text) == (status, status != 200), page
            assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")


def test_no_route_but_signing_in_and_the_static_files_is_open(serve):
    from gateway.dashboard.app import create_app

    gateway = serve(keys=KEYS)
    nobody, web = gateway.using(None).http, gateway.using("web-secret-for-tests").http
    routes = [(method, route.path) for route in create_app(gateway.kit).routes for method in route.methods]
    is_open = re.compile(r"/dashboard/(sign-|static|authorize$|callback$|connect($|/))").match
    guarded = [each for each in routes if each[0] != "OPTIONS" and not is_open(each[1])]

    assert ("POST", "/dashboard/chat/completions") in guarded
    assert {(nobody.request(*each).status_code, web.request(*each).status_code) for each in guarded} == {(401, 403)}


def test_the_cookie_is_private_and_good_for_the_dashboard_alone(serve):
    browser, response = sign_in(serve(keys=KEYS), " admin-secret-for-tests\n")

    cookie = response.headers["set-cookie"]
    assert cookie.endswith("HttpOnly; SameSite=Lax")
    assert "admin-secret-for-tests" not in cookie
    assert browser.get("/dashboard").status_code == 200
    assert browser.get("/api/cache", headers={"cookie": cookie.partition(";")[0]}).status_code == 401


def test_behind_tls_the_cookie_is_secure(serve):
    _, response = sign_in(serve(keys=KEYS), headers={"x-forwarded-proto": "https"})

    assert response.headers["set-cookie"].endswith("; Secure")


def test_only_a_key_that_has_a_page_signs_in(serve):
    gateway = serve(keys=KEYS)

    replies = [sign_in(gateway, key)[1] for key in ("wrong", "", "web-secret-for-tests", "x" * 20_000)]

    assert [reply.status_code for reply in replies] == [401, 401, 403, 413]
    assert not any("set-cookie" in reply.headers for reply in replies)


def test_the_cookie_works_on_a_replica_until_its_key_is_revoked(serve):
    first, second = serve(keys=KEYS), serve(keys=KEYS)
    browser, _ = sign_in(first)

    def status_with(**changes):
        second.kit.access.keyring.replace([KeySettings(**OPS | changes)])
        return browser.get(f"{second.url}/dashboard").status_code

    assert [status_with(), status_with(key="rotated"), status_with(name="other")] == [200, 401, 401]
    assert status_with(admin=False, models=[]) == 403


@pytest.mark.parametrize("store", ["redis_url", "sqlite"])
def test_signing_out_ends_a_copy_of_the_cookie_on_every_replica(serve, request, store):
    shared = {"redis_url": request.getfixturevalue(store)} if store == "redis_url" else {}
    replicas = serve(keys=KEYS, **shared), serve(keys=KEYS, **shared)
    (leaving, _), (staying, _) = sign_in(replicas[0]), sign_in(replicas[0])
    copied = {"cookie": f"{access.COOKIE}={leaving.cookies[access.COOKIE]}"}

    def statuses():
        return [each.using(None).http.get("/dashboard", headers=copied).status_code for each in replicas]

    assert statuses() == [200, 200]
    assert leaving.post("/dashboard/sign-out").status_code == 303
    assert statuses() == [401, 401]
    assert staying.get("/dashboard").status_code == 200


def test_an_altered_or_expired_cookie_is_refused(serve, monkeypatch):
    gateway = serve(keys=KEYS)

    ticket = sign_in(gateway)[0].cookies[access.COOKIE]
    postdated = ticket.replace(".gAAAAA", ".gAAAAB")

    def status(cookie):
        headers = {"cookie": f"{access.COOKIE}={cookie}".encode()}
        return gateway.using(None).http.get("/dashboard", headers=headers).status_code

    assert status(ticket) == 200
    assert [status(each) for each in (postdated, ticket[:-8], "", "zz.x", "é", f"{b'ops'.hex()}.é")] == [401] * 6
    monkeypatch.setattr(access, "LIFETIME_SECONDS", -1)
    assert status(ticket) == 401


def test_signing_out_ends_a_cookie_however_it_is_spelt(serve):
    gateway = serve(keys=KEYS)
    browser, _ = sign_in(gateway)
    respelt = {"cookie": f"{access.COOKIE}={browser.cookies[access.COOKIE].replace('.g', '.g!')}"}

    browser.post("/dashboard/sign-out")

    assert gateway.using(None).http.get("/dashboard", headers=respelt).status_code == 401


def test_a_change_must_come_from_the_dashboards_own_page(serve):
    gateway = serve(keys=KEYS, cors_origins=["*"])
    browser, _ = sign_in(gateway)

    def change(ttl, headers):
        return browser.patch("/dashboard/api/cache", json={"ttl": ttl}, headers=headers).status_code

    assert change(7, OURS | {"origin": gateway.url}) == 200
    foreign = [{"origin": "http://127.0.0.1:1"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}]
    assert [change(1, headers) for headers in ({}, *(OURS | each for each in foreign))] == [403] * 4
    assert gateway.api("GET", "/api/cache")["ttl"] == 7
    assert sign_in(gateway, headers={"sec-fetch-site": "cross-site"})[1].status_code == 403


def test_with_no_keys_it_is_open_but_not_to_other_sites(gateway):
    assert gateway.http.get("/dashboard").status_code == 200
    assert gateway.http.delete("/dashboard/api/cache", headers={"sec-fetch-site": "cross-site"}).status_code == 403


def test_signing_in_leads_only_to_a_page_of_the_dashboard(serve):
    gateway = serve(keys=KEYS)

    def destination(place):
        response = sign_in(gateway, params={"next": place})[1]
        return urljoin(str(response.url), response.headers["location"]).removeprefix(gateway.url)

    assert destination("/tool?name=calculator") == "/dashboard/tool?name=calculator"
    assert {destination(place) for place in ("//example.com", "/../v1", "?\r\nx: y", "http://a")} == {"/dashboard"}


def test_watching_is_free_but_chatting_counts_against_the_key(serve, model):
    browser, _ = sign_in(serve(keys=[OPS | {"requests_per_minute": 1}]))
    model.will(say("Hi"))
    body = {"model": "test-model", "messages": [{"role": "user", "content": "Hi"}]}

    assert [browser.get("/dashboard").status_code for _ in range(3)] == [200] * 3
    assert [browser.post("/dashboard/chat/completions", json=body, headers=OURS).status_code for _ in "12"] == [
        200,
        429,
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("path", ["/dashboard", "/dashboard/", "/dashboard/traffic", "/dashboard/traffic/"])
async def test_links_stay_under_the_prefix_that_the_app_is_mounted_at(path, tmp_path):
    async with await build(Config(data_dir=tmp_path, tools={"python_exec": {"enabled": False}})) as kit:
        transport = httpx.ASGITransport(kit.app, root_path="/api")
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            page = await client.get(f"/api{path}")
            tags = BeautifulSoup(page.text, "lxml").select("[href], [src]")
            links = {page.url.join(tag.get("href") or tag["src"]).copy_with(fragment=None) for tag in tags}

            assert len(links) > 10
            assert {link.path for link in links if not link.path.startswith("/api/dashboard")} == {"/api/docs"}
            assert {(await client.get(link)).status_code for link in links} == {200}
            assert (await client.get("/api/dashboard/api/cache")).status_code == 200


@pytest.mark.anyio
async def test_signing_in_works_in_a_host_app_and_its_cookie_stays_under_the_prefix(tmp_path):
    from starlette.applications import Starlette
    from starlette.routing import Mount

    config = Config(data_dir=tmp_path, tools={"python_exec": {"enabled": False}}, keys=[KeySettings(**OPS)])
    async with await build(config) as kit:
        transport = httpx.ASGITransport(Starlette(routes=[Mount("/llm/one", kit.app)]))
        async with httpx.AsyncClient(transport=transport, base_url="http://host.test", follow_redirects=True) as client:
            form = await client.get("/llm/one/dashboard/tools")
            action = BeautifulSoup(form.text, "lxml").form["action"]
            page = await client.post(form.url.join(action), data={"key": "admin-secret-for-tests"})

    assert (page.status_code, page.url.path) == (200, "/llm/one/dashboard/tools")
    assert [cookie.path for cookie in client.cookies.jar] == ["/llm/one/dashboard"]
