"""What a request that is sent again may get of an earlier one."""

from types import SimpleNamespace

import pytest

from gateway import ToolContext, tool
from tests.support.gateways import assistant, user
from tests.support.model import call, fail, say
from tests.support.runs import ended
from tests.support.wire import post_response, respond

pytestmark = pytest.mark.slow


@tool
async def balance(ctx: ToolContext) -> str:
    """The user's balance."""
    return f"balance of {ctx.user}"


def chat(*earlier, **options):
    def ask(gateway, place, name):
        body = {"model": "agent", "messages": [*earlier, user("My balance")], "user": name}
        return gateway.http.post("/v1/chat/completions", json=body | {"gateway": {"session_id": place} | options})

    return ask


def in_a_conversation(gateway, place, name):
    return post_response(gateway, "My balance", conversation=place, user=name)


def test_only_its_own_user_resumes_a_turn_that_failed(serve, model):
    gateway = serve(balance)
    opening = (user("Hi"), assistant("Hello."))
    for ask in (chat(), chat(*opening), chat(*opening, history="replace"), in_a_conversation):
        for first, second in (("ann", "bob"), ("ann", None), (None, "bob")):
            place = gateway.api("POST", "/v1/conversations", {})["id"]
            model.will(say("Hello."), call("balance"), fail(500), call("balance"), fail(500), say("There."))
            gateway.chat("Hi", model="agent", session=place)
            assert ask(gateway, place, first).json()["error"]["code"] == "side_effects_ran"

            assert ask(gateway, place, second).json()["error"]["code"] == "side_effects_ran"
            assert model.requests[-2].roles[-1] == "user"
            assert ask(gateway, place, second).status_code == 200
            assert model.last.texts[-1] == f"balance of {second}"


def test_a_deleted_response_is_neither_replayed_nor_made_again(start, site, model):
    gateway = start(ledger={"content": False})
    session = gateway.create_session()["session_id"]
    cases = [({}, "v1/responses"), ({}, "api/sessions"), ({"gateway": {"session_id": session}}, "v1/responses")]
    cases += [({"background": True}, "v1/responses"), ({"model": "test-model", "user": "ann"}, "v1/responses")]
    for number, (fields, route) in enumerate(cases):
        request = fields | {"headers": {"idempotency-key": f"key-{number}"}}
        made = respond(gateway, f"Words {number}", **request)
        ended(gateway, SimpleNamespace(id=made["id"]))
        assert respond(gateway, f"Words {number}", **request)["id"] == made["id"]
        asked = len(model.requests)

        gateway.api("DELETE", f"/{route}/{made['id']}")

        again = post_response(gateway, f"Words {number}", **request)
        assert (again.status_code, again.json()["error"]["code"]) == (410, "response_deleted")
        assert len(model.requests) == asked
        if site.redis and "gateway" not in fields:  # a session keeps its tape, and SQLite overwrites later
            assert site.traces(f"Words {number}") == []
