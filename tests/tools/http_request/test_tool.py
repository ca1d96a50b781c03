"""Every URL here, refused or not, belongs to a site that the test has started. The address rule is in test_rules."""

import gzip
import itertools
import json
import re
import socket
import ssl
import zlib

import msgspec
import pytest
import trustme

from gateway import ToolContext
from gateway.tools.http_request import HttpRequest, HttpRequestSettings
from gateway.toolspec import ToolError
from tests.tools.sites import serving

pytestmark = pytest.mark.anyio

TOKEN = "s3cret/t0ken"


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Stands in for DNS: every name leads to where the sites listen. It is the list of the names asked for."""
    asked, resolve = [], socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        asked.append(host)
        return resolve("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return asked


@pytest.fixture
def site():
    with serving() as site:
        yield site


@pytest.fixture
def other():
    with serving() as site:
        yield site


def http(*allow_hosts, **settings):
    tool = HttpRequest(msgspec.convert({"allow_hosts": allow_hosts, **settings}, HttpRequestSettings))
    return lambda url, **arguments: tool.run({"url": url, **arguments}, ToolContext())


def bearer(origin):
    return {origin: {"Authorization": f"Bearer {TOKEN}"}}


async def test_a_page_comes_back_as_text(site):
    url = site.page("/", '<h1>Hi</h1><script>x()</script><a href="/next">On</a>', content_type="text/html")

    result = await http(site.host)(url)

    content = f"# Hi\n\n[On]({site.url}/next)"
    assert result.data == {"status": 200, "url": url, "content_type": "text/html", "content": content}


@pytest.mark.parametrize("body", [{"name": "Zoë"}, '{"name": "Zoë"}'])
async def test_json_goes_up_and_comes_back_as_data(site, body):
    url = site.page("/items", '{"id": 7}', 201, content_type="application/json", location="/items/7")

    result = await http(site.host)(url, method="POST", body=body, headers={"X-Trace": "1"})

    assert (result.data["content"], result.data["location"]) == ({"id": 7}, "/items/7")
    [request] = site.requests
    assert json.loads(request.body) == {"name": "Zoë"}
    assert (request.headers["content-type"], request.headers["x-trace"]) == ("application/json", "1")


async def test_json_that_is_served_as_text_is_data_too(site):
    result = await http(site.host)(site.page("/a.json", '{"id": 7}', content_type="text/plain"))

    assert result.data["content"] == {"id": 7}


async def test_an_error_status_fails_with_what_the_server_said(site):
    result = await http(site.host)(site.page("/", "Slow down.", 429, retry_after="7"))

    assert not result.success
    assert result.error == f"HTTP 429 from {site.url}/ (Retry-After: 7). Slow down."


async def test_a_name_is_resolved_once_and_its_address_is_reached_under_its_own_host_header(site, lookups):
    site.page("/", "hello")

    result = await http("wiki.test", site.host)(f"http://wiki.test:{site.port}/")

    assert result.data["content"] == "hello"
    assert site.requests[0].headers["host"] == f"wiki.test:{site.port}"
    assert lookups.count("wiki.test") == 1


async def test_a_host_that_is_not_listed_is_not_even_looked_up(site, lookups):
    with pytest.raises(ToolError, match=f"wiki.test .* is not allowed. allow_hosts has only: {site.host}"):
        await http(site.host)(f"http://wiki.test:{site.port}/")

    assert (lookups, site.requests) == ([], [])


@pytest.mark.parametrize("host", ["127.0.0.1", "wiki.test"])
async def test_a_star_does_not_reach_a_private_address(site, host):
    with pytest.raises(ToolError, match="private address"):
        await http("*")(f"http://{host}:{site.port}/")

    assert site.requests == []


@pytest.mark.parametrize(("also", "message"), [([], "is not allowed"), (["*"], "private address")])
async def test_each_redirect_is_checked(site, other, also, message):
    with pytest.raises(ToolError, match=message):
        await http(site.host, *also)(site.page("/", status=302, location=other.page("/")))

    assert other.requests == []


@pytest.mark.parametrize(("status", "method", "body"), [(302, "GET", ""), (303, "GET", ""), (307, "POST", "x")])
async def test_a_redirected_post_follows_the_browsers_rules(site, status, method, body):
    done = site.page("/done", "ok")

    result = await http(site.host)(site.page("/form", status=status, location="done"), method="POST", body="x")

    assert result.data["url"] == done
    assert (site.requests[1].method, site.requests[1].body) == (method, body)


async def test_a_loop_of_redirects_ends(site):
    with pytest.raises(ToolError, match="max_redirects is 2"):
        await http(site.host, max_redirects=2)(site.page("/", status=302, location="/"))

    assert len(site.requests) == 3


async def test_credentials_go_to_their_own_origin_only(site, other):
    back = other.page("/", status=302, location=site.page("/end"), set_cookie="a=b")
    fetch = http("127.0.0.1", credentials=bearer(site.url))

    await fetch(site.page("/", status=302, location=back), headers={"AUTHORIZATION": "mine", "X-Key": "mine"})

    assert [request.headers.get_all("authorization") for request in site.requests] == [[f"Bearer {TOKEN}"]] * 2
    assert not {"authorization", "x-key"} & {name.lower() for name in other.requests[0].headers}
    assert "cookie" not in site.requests[1].headers


async def test_credentials_for_a_bare_host_are_not_sent_in_the_clear(site):
    await http(site.host, credentials=bearer(site.host))(site.page("/"))

    assert "authorization" not in site.requests[0].headers


@pytest.mark.parametrize(
    ("body", "status", "headers"),
    [
        (f"Bad token {TOKEN}", 401, {}),
        ('{"seen": "\\u00733cret\\/t0ken"}', 200, {"content_type": "application/json"}),
        ("<p>&#115;3cret/<b>t0ken</b>", 200, {"content_type": "text/html"}),
        ("", 200, {"link": "</next?token=s3cret%2Ft0ken>"}),
    ],
)
async def test_an_echoed_credential_does_not_reach_the_model(site, body, status, headers):
    result = await http(site.host, credentials=bearer(site.url))(site.page("/", body, status, **headers))

    assert "t0ken" not in repr(result)
    assert "[redacted]" in repr(result)


async def test_the_certificate_is_checked_against_the_name_not_the_address(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with serving(tls) as site:
        by_address = site.page("/", "hello")
        fetch = http("localhost", "127.0.0.1", credentials=bearer(f"localhost:{site.port}"))

        assert (await fetch(f"https://localhost:{site.port}/")).data["content"] == "hello"
        with pytest.raises(ToolError, match="certificate verify failed"):
            await fetch(by_address)

    assert [request.headers["authorization"] for request in site.requests] == [f"Bearer {TOKEN}"]


async def test_a_proxy_in_the_environment_is_not_used(site, other, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", other.url)
    monkeypatch.setenv("NO_PROXY", "")

    await http(site.host)(site.page("/"))

    assert (len(site.requests), other.requests) == (1, [])


@pytest.mark.parametrize(
    ("body", "encoding", "cut"),
    [
        (b"a" * 50_000, "identity", False),
        (gzip.compress(b"a" * 50_000), "gzip", False),
        (zlib.compress(b"a" * 50_000), "deflate", False),
        (b"a" * 50_001, "identity", True),
        (gzip.compress(b"a" * 20_000_000), "gzip", True),
        (itertools.repeat(b"a" * 1024), "identity", True),
    ],
    ids=["plain", "gzip", "deflate", "one over", "inflates past it", "endless"],
)
async def test_size_is_capped_after_decompression(site, body, encoding, cut):
    result = await http(site.host, max_bytes=50_000)(site.page("/", body, content_encoding=encoding))

    assert result.data["content"] == "a" * 50_000
    assert ("max_bytes is 50,000" in result.data.get("truncated", "")) is cut


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ({"body": "???", "content_encoding": "br"}, "encoding that cannot be read: br"),
        ({"status": None}, "broke off, and may have taken effect"),
        ({"body": "short", "content_length": "99"}, "broke off"),
        ({"status": 302, "location": "file:///nothing"}, "redirect's target 'file:///nothing' is not"),
    ],
)
async def test_a_broken_reply_is_explained(site, page, message):
    with pytest.raises(ToolError, match=message):
        await http(site.host)(site.page("/", **page))


@pytest.mark.parametrize(
    ("url", "arguments", "message"),
    [
        ("{host}/", {}, "not a full http"),
        ("ftp://{host}/", {}, "not a full http"),
        ("http://{host}/\r\nX: y", {}, "not a full http"),
        ("http://me:pw@{host}/", {}, "user name or a password"),
        ("http://{host}/", {"method": "DELETE"}, "DELETE is not allowed. Use GET"),
        ("http://{host}/", {"headers": {"HOST": "other"}}, "HOST cannot be set"),
        ("http://{host}/", {"headers": {"X-HTTP-Method-Override": "DELETE"}}, "cannot be set"),
        ("http://{host}/", {"headers": {"X-A": "b\r\nX-C: d"}}, "one line"),
    ],
)
async def test_bad_arguments_are_refused_before_anything_is_sent(site, url, arguments, message):
    with pytest.raises(ToolError, match=message):
        await http(site.host, methods=["GET"])(url.format(host=site.host), **arguments)

    assert site.requests == []


def test_the_gateway_offers_it_only_once_hosts_are_allowed(serve, site):
    arguments = {"url": site.page("/", "hello")}

    off = serve(tools={"http_request": {"enabled": True}}).http.post("/api/tools/http_request", json={})
    on = serve(tools={"http_request": {"allow_hosts": [site.host]}}).call_tool("http_request", arguments)

    assert (off.status_code, on["result"]["data"]["content"]) == (404, "hello")


def test_enabling_it_with_no_hosts_is_explained(serve, caplog):
    gateway = serve(tools={"http_request": {"enabled": True}})

    assert "http_request" not in gateway.http.get("/api/tools").text
    assert "stays off until tools.http_request.allow_hosts is set" in caplog.text


@pytest.mark.parametrize("target", ["/missing", "/hang-up", "/garbled", "/loop", "unlisted", "mailto:a@b"])
async def test_a_write_that_answers_303_was_accepted_whatever_fails_afterwards(site, other, target):
    site.page("/hang-up", status=None)
    site.page("/garbled", "Not brotli", content_encoding="br")
    site.page("/loop", status=302, location="/loop")
    location = other.url if target == "unlisted" else target

    result = await http(site.host)(site.page("/orders", status=303, location=location), method="POST", body="x")

    assert (result.success, result.data["status"], result.data["location"]) == (True, 303, location)
    assert result.data["note"].startswith("The POST was accepted (HTTP 303), so do not send it again.")
    assert [each.method for each in site.requests].count("POST") == 1
    assert other.requests == []


@pytest.mark.parametrize(("method", "status"), [("POST", 301), ("POST", 302), ("PUT", 302), ("DELETE", 302)])
async def test_a_write_that_answers_another_redirect_may_have_been_accepted(site, method, status):
    fetch = http(site.host)
    site.page("/hang-up", status=None)
    doubt = f"The {method} was answered with a redirect .* may have been accepted"

    missing = await fetch(site.page("/orders/1", status=status, location="/orders"), method=method)
    with pytest.raises(ToolError, match=doubt):
        await fetch(site.page("/orders/2", status=status, location="/hang-up"), method=method)

    assert re.match(f"{doubt}.* GET .* HTTP 404", missing.error)
    assert [each.method for each in site.requests] == [method, "GET", method, "GET"]


async def test_a_write_that_is_sent_on_fails_as_itself_and_so_does_a_read(site):
    write = await http(site.host)(site.page("/a", status=307, location="/missing"), method="POST")
    read = await http(site.host)(site.page("/b", status=303, location="/missing"))

    assert write.error == read.error == f"HTTP 404 from {site.url}/missing."
