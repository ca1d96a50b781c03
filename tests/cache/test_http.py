"""A GET obeys the rules of its reply."""

import json

import pytest

from tests.tools.sites import serving

pytestmark = pytest.mark.slow

LONG_AGO = "Mon, 01 Jan 2001 01:00:00 GMT"


@pytest.fixture
def site():
    with serving() as site:
        yield site


@pytest.fixture(params=["memory", "redis"])
def start(request, serve, site, tmp_path):
    """The site is both an API, with the tools `api__read` and `api__write`, and a host for `http_request`."""
    name = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
    operations = {"get": {"operationId": "read"}, "post": {"operationId": "write"}, "parameters": name}
    (tmp_path / "api.json").write_text(json.dumps({"openapi": "3.0.3", "paths": {"/{name}": operations}}))
    settings = {"openapi": {"api": {"spec": "api.json", "base_url": site.url}}}
    if request.param == "redis":
        settings["redis_url"] = request.getfixturevalue("redis_url")
    web = {"allow_hosts": [site.host], "methods": ["GET", "POST"]}
    return lambda **options: serve(tools={"http_request": web, "api__read": options}, **settings)


def get(gateway, name, user="ann"):
    answer = gateway.call_tool("api__read", {"name": name}, headers={"x-user-id": user})
    return answer["result"]["data"], answer["metadata"]["cached"]


def fetch(gateway, url, **arguments):
    answer = gateway.call_tool("http_request", {"url": url, **arguments})
    return answer["result"]["data"]["content"], answer["metadata"]["cached"]


REPLIES = [  # the headers; whether the second call is a hit with no setting, and with `cache: true`
    ({"cache_control": "max-age=600"}, True, True),
    ({"cache_control": 'Private="a, no-store, b", MAX-AGE="600"'}, True, True),
    ({"cache_control": "max-age=" + "9" * 5000}, True, True),
    ({"expires": LONG_AGO, "cache_control": "public"}, False, False),
    ({"expires": "Fri, 01 Jan 2100 00:00:00 GMT"}, True, True),
    ({}, False, True),
    ({"etag": '"1"'}, False, True),
    ({"cache_control": "max-age=600, no-store"}, False, False),
    ({"cache_control": "max-age=600, no-cache"}, False, False),
    ({"cache_control": "max-age=600", "age": "600"}, False, False),
    ({"cache_control": "max-age=600", "vary": "accept, *"}, False, False),
    ({"cache_control": "max-age=600, max-age=5"}, False, False),
    ({"cache_control": "max-age=-1"}, False, False),
    ({"expires": "0"}, False, False),
]


@pytest.mark.parametrize("setting", [None, True, False])
def test_a_reply_says_whether_it_may_be_served_again(start, site, setting):
    gateway = start(cache=setting)
    for number, (headers, by_default, when_on) in enumerate(REPLIES):
        url = site.page(f"/{number}", "hello", **headers)
        expected = {None: by_default, True: when_on, False: False}[setting]

        assert [get(gateway, str(number)) for _ in range(2)] == [("hello", False), ("hello", expected)], headers
        assert get(gateway, str(number), "bob") == ("hello", False)
        if setting is None:
            assert [fetch(gateway, url) for _ in range(2)] == [("hello", False), ("hello", expected)], headers


def test_an_etag_is_revalidated(start, site):
    gateway = start()
    site.page("/a", "first", etag='W/"1"')
    get(gateway, "a")
    site.page("/a", status=304)
    assert [get(gateway, "a")[0] for _ in range(2)] == ["first", "first"]
    site.page("/a", "second", etag='"2"')
    assert get(gateway, "a")[0] == "second"
    site.page("/a", status=304, cache_control="max-age=600")
    assert [get(gateway, "a") for _ in range(2)] == [("second", False), ("second", True)]

    assert [each.headers["if-none-match"] for each in site.requests] == [None, 'W/"1"', 'W/"1"', 'W/"1"', '"2"']


def test_a_reply_that_turns_to_no_store_leaves_nothing(start, site):
    gateway = start()
    site.page("/a", "first", etag='"1"')
    get(gateway, "a")
    site.page("/a", "secret", etag='"2"', cache_control="no-store")

    assert get(gateway, "a") == ("secret", False)
    assert gateway.api("GET", "/api/cache")["size"] == 0


def test_a_post_ends_what_gets_stored_and_a_get_does_not(start, site):
    gateway = start()
    url = site.page("/a", "hello", cache_control="max-age=600")
    get(gateway, "a")
    fetch(gateway, url)
    fetch(gateway, site.page("/b"))
    assert [get(gateway, "a")[1], fetch(gateway, url)[1]] == [True, True]

    gateway.call_tool("api__write", {"name": "a"})
    assert not any(fetch(gateway, url, method="POST")[1] for _ in range(2))

    assert [get(gateway, "a")[1], fetch(gateway, url)[1]] == [False, False]


def test_neither_a_redirect_nor_a_call_with_rules_of_its_own_is_cached(start, site):
    gateway = start()
    url = site.page("/a", "hello", cache_control="max-age=600")
    latest = site.page("/latest", status=302, location="/a")

    assert not any(fetch(gateway, latest)[1] for _ in range(2))
    assert not any(fetch(gateway, url, headers={"Cache-Control": "no-cache"})[1] for _ in range(2))


@pytest.mark.parametrize("status", [202, 504, None])
def test_nothing_is_stored_while_a_write_may_still_be_under_way(start, site, status):
    gateway = start()
    site.page("/a", "hello", cache_control="max-age=600")
    site.page("/slow", status=status)

    gateway.call_tool("api__write", {"name": "slow"})

    assert not any(get(gateway, "a")[1] for _ in range(2))
