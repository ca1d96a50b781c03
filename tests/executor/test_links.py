"""A link to a file ends with the key and the session that were given it."""

import time

import pytest

from tests.support.model import call, say

KEYS = [{"name": "admin", "key": "the-admins-own-secret", "admin": True}]


def link_from(client, **options):
    return client.call_tool("file_write", {"path": "a.txt", "content": "mine"}, **options)["files"][0]["url"]


def status_of(gateway, link):
    return gateway.using(None).http.get(link).status_code


def pass_time(monkeypatch, seconds):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + seconds)


@pytest.mark.parametrize("ending", ["revoked", "replaced", "rotated", "expired"])
def test_links_end_with_their_key(serve, model, monkeypatch, ending):
    gateway = serve(keys=KEYS)
    web = gateway.using(gateway.api("POST", "/api/keys", {"name": "web", "expires_at": time.time() + 600})["key"])
    model.will(call("file_write", path="a.txt", content="mine"), say("Done."))
    of_turn = web.chat("Go", mode="auto").gateway["files"][0]["url"]
    links = [of_turn, link_from(web), link_from(web, session="s1"), link_from(web, headers={"x-user-id": "ann"})]
    anothers = link_from(gateway)
    assert {status_of(gateway, link) for link in links} == {200}

    if ending in ("revoked", "replaced"):
        gateway.api("DELETE", "/api/keys/web")
    if ending == "replaced":
        gateway.api("POST", "/api/keys", {"name": "web", "reuse_name": True})
    if ending == "rotated":
        gateway.api("POST", "/api/keys/web/rotate", {})
    if ending == "expired":
        pass_time(monkeypatch, 601)

    assert {status_of(gateway, link) for link in links} == {403}
    assert status_of(gateway, anothers) == 200


def test_a_link_of_an_open_gateway_ends_with_its_first_key(gateway):
    link = link_from(gateway)

    gateway.api("POST", "/api/keys", {"name": "default", "admin": True})

    assert status_of(gateway, link) == 403


def test_a_link_ends_as_its_session_expires(gateway, monkeypatch):
    gateway.create_session("s1", ttl=600)
    link = link_from(gateway, session="s1")
    assert status_of(gateway, link) == 200

    pass_time(monkeypatch, 601)
    monkeypatch.setattr(gateway.kit.store.clock, "now", time.time)  # which otherwise waits to see if a jump lasts

    assert status_of(gateway, link) == 404


def test_a_link_cannot_borrow_anothers_holder(gateway):
    own, other = link_from(gateway, session="s1"), link_from(gateway)

    borrowed = own.partition("?")[0] + "?" + other.partition("?")[2].partition("&")[0] + "&" + own.partition("&")[2]

    assert status_of(gateway, borrowed) == 403
