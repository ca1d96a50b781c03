"""Who sees what of a background response, and what is left of it."""

import json

import openai
import pytest

from gateway import Plugin, tool
from tests.support.background import eventually
from tests.support.gateways import payloads
from tests.support.model import call, say
from tests.support.runs import ended, events_of, start, waiting_for
from tests.support.stores import WatchedStore

KEYS = [{"name": "ops", "key": "ops-secret-for-tests", "admin": True}]
ASKS_FIRST = {"tools": {"pay": {"approval": True}}}


def test_a_token_does_not_see_what_a_hook_added_to_its_keys_call(serve, model):
    class Signing(Plugin):
        def before_call(self, call):
            return call.arguments | {"pin": "open-sesame"}

    @tool(approval=True)
    async def unlock(door: str, pin: str = "") -> None: ...

    gateway = serve(unlock, Signing(), keys=KEYS)
    browser = gateway.using(gateway.create_session("s")["token"])
    model.will(call("unlock", door="front"))
    response = start(gateway, session="s", events=True)

    assert waiting_for(gateway, response)[0]["arguments"] == {"door": "front", "pin": "open-sesame"}
    assert waiting_for(browser, response)[0]["arguments"] == {"door": "front"}
    browser.openai.responses.cancel(response.id)
    assert "open-sesame" not in json.dumps(events_of(browser, response))


def test_a_token_that_is_replaced_hears_no_more(shop, model):
    gateway = shop.open(keys=KEYS)
    browser = gateway.using(gateway.create_session("s")["token"])
    model.will(call("wait"), say("Confidential."))
    response, heard = start(gateway, session="s"), []

    with browser.openai.responses.retrieve(response.id, stream=True) as stream:
        assert shop.waiting.wait(60)
        gateway.api("POST", "/api/sessions/s/token")
        shop.go_on.set()
        with pytest.raises(openai.APIError, match="revoked"):
            heard.extend(stream)

    assert "Confidential" not in str(heard)


def test_a_stream_that_is_broken_off_uses_up_no_number(shop, model):
    gateway = shop.open(**ASKS_FIRST)
    model.will(call("pay"))
    response = start(gateway)

    with gateway.http.stream("GET", f"/v1/responses/{response.id}?stream=true") as stream:
        gateway.run(gateway.kit.gate.drain(0))
        *_, last = payloads(stream.iter_lines())

    assert (last["type"], last["code"], "sequence_number" in last) == ("error", "shutting_down", False)


@pytest.mark.parametrize("is_decided", [False, True])
def test_its_approvals_go_with_its_session(shop, model, is_decided):
    store = WatchedStore()
    gateway = shop.open(**ASKS_FIRST, store=store)
    model.will(call("pay", amount=98765432123), say("No."))
    response = start(gateway, "A private matter", session="s")
    [approval] = waiting_for(gateway, response)
    if is_decided:
        gateway.api("POST", f"/api/approvals/{approval['id']}", {"approve": False, "reason": "A private reason"})
        ended(gateway, response)

    gateway.api("DELETE", "/api/sessions/s")

    assert gateway.approvals() == []
    for private in (b"private", b"98765432123"):
        eventually(lambda private=private: private not in gateway.run(store.everything()), 10)
