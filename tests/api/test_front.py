"""Host, Origin and CORS."""

import httpx
import pytest

KEYS = [{"name": "web", "key": "web-secret-for-tests"}]
APP = "https://app.example.com"


def status(gateway, **headers):
    return gateway.http.post("/api/sessions", headers=headers).status_code


def test_with_no_keys_only_this_machines_names_are_answered(serve):
    gateway = serve(allowed_hosts=["Gateway.test", "*.lan"])
    ours = ["localhost", "LOCALHOST:8000", "127.0.0.1:8000", "[::1]:8000", "gateway.test:8000", "box.lan"]
    foreign = ["evil.test", "localhost.evil.test", "127.0.0.1.evil.test:8000", "0.0.0.0:8000", "[::1", "box.lan.evil"]

    assert [status(gateway, host=host) for host in ours + foreign] == [200] * len(ours) + [403] * len(foreign)


def test_with_no_keys_a_web_page_cannot_drive_the_gateway(serve):
    gateway = serve(cors_origins=[APP])

    for origin in ("https://evil.test", "null", "http://localhost:3000", f"{APP}.evil.test", "http://app.example.com"):
        assert status(gateway, origin=origin) == 403
    assert status(gateway, host="evil.test:8000", origin="http://evil.test:8000") == 403
    assert gateway.api("GET", "/api/sessions")["sessions"] == []
    assert [status(gateway, origin=origin) for origin in (APP, gateway.url)] == [200, 200]


def test_with_no_keys_a_mounted_app_serves_no_other_machine(gateway):
    async def ask(peer):
        transport = httpx.ASGITransport(gateway.kit.app, client=(peer, 5000))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return (await client.get("/api/tools")).status_code

    assert [gateway.run(ask(peer)) for peer in ("192.0.2.1", "2001:db8::1", "::ffff:127.0.0.1")] == [403, 403, 200]


@pytest.mark.parametrize(
    "header",
    ["Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP", "CF-Connecting-IP", "Via"],
)
def test_with_no_keys_a_forwarded_request_is_told_to_make_one(gateway, header):
    ways_in = ["POST /v1/chat/completions", "POST /v1/messages", "POST /mcp", "POST /api/keys", "GET /dashboard"]

    for way in [*ways_in, "POST /dashboard/api/tools/calculator", "GET /metrics"]:
        refused = gateway.http.request(*way.split(), headers={header: "127.0.0.1"})
        assert (refused.status_code, "toolway keys create" in refused.json()["error"]["message"]) == (403, True), way


def test_the_first_key_lets_forwarded_requests_in(gateway):
    admin = gateway.using(gateway.api("POST", "/api/keys", {"name": "ops", "admin": True})["key"])

    assert [status(each, **{"x-forwarded-for": "192.0.2.1"}) for each in (admin, gateway)] == [200, 401]


def test_with_keys_any_host_is_answered(serve):
    assert status(serve(keys=KEYS), host="gateway.example.com", origin="https://other.test") == 200


@pytest.mark.parametrize("listed", [APP, "HTTPS://App.example.com/", "https://*.example.com", "*"])
def test_a_listed_origin_passes_the_preflight_and_can_read_errors(serve, listed):
    browser = serve(keys=KEYS, cors_origins=[listed]).using(None).http
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-session-id"}

    preflight = browser.options("/v1/chat/completions", headers={"origin": APP} | asked)
    refused = browser.post("/v1/chat/completions", headers={"origin": APP})

    assert (preflight.status_code, refused.status_code) == (204, 401)
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-session-id"
    assert [each.headers["access-control-allow-origin"] for each in (preflight, refused)] == [APP, APP]
    assert "access-control-allow-credentials" not in preflight.headers


@pytest.mark.parametrize("listed", [[], [APP]])
def test_any_other_origin_gets_no_cors_header(serve, listed):
    gateway = serve(keys=KEYS, cors_origins=listed)

    for method in ("OPTIONS", "GET"):
        response = gateway.http.request(method, "/api/tools", headers={"origin": "https://evil.test"})
        assert not [name for name in response.headers if name.startswith("access-control")]


def test_a_request_id_is_kept_only_if_it_is_plain(gateway):
    kept, replaced = (gateway.http.get("/nonesuch", headers={"x-request-id": each}) for each in ("trace-1", "<b> x"))

    assert kept.headers["x-request-id"] == "trace-1"
    assert replaced.headers["x-request-id"].startswith("req_")
