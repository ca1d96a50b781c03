"""Calls over /mcp that wait for a person: cancelling one, and confirming one."""

import json
from contextlib import contextmanager
from functools import partial

import pytest

from gateway import tool
from tests.support.background import eventually
from tests.support.mcp_clients import ACCEPT, User, connected, modern, rpc, text

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CONFIRM = {"refund": {"confirm": True}}
APPROVE = {"refund": {"approval": True}}
ELICITS = {"elicitation": {}}
YES = {"action": "accept", "content": {}}
CANCEL = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def serve(serve, refunds):
    @tool
    async def refund(order: str) -> str:
        refunds.append(order)
        return f"Refunded {order}."

    return partial(serve, refund)


def handshake(gateway, capabilities=None, **headers):
    """The headers of a new client of the older protocol."""
    hello = rpc("initialize", protocolVersion="2025-11-25", capabilities=capabilities or {})
    hello["params"]["clientInfo"] = {"name": "test", "version": "1"}
    session = gateway.http.post("/mcp", json=hello, headers=ACCEPT).headers["mcp-session-id"]
    return ACCEPT | {"mcp-session-id": session, "mcp-protocol-version": "2025-11-25"} | headers


@contextmanager
def refunding(gateway, headers, order):
    """The messages of a call's stream, from when it has begun."""
    message = rpc("tools/call", name="refund", arguments={"order": order}, _meta={"progressToken": "p"})
    with gateway.http.stream("POST", "/mcp", json=message, headers=headers) as response:
        yield (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


def answers(messages):
    return [each["result"]["content"][0]["text"] for each in messages if "result" in each]


def round_of(gateway, asked=None, answer=YES, order="A1", **headers):
    """The reply to a call in the newer protocol, which answers the result `asked`."""
    again = asked and {
        "requestState": asked["requestState"],
        "inputResponses": dict.fromkeys(asked["inputRequests"], answer),
    }
    request = modern("tools/call", ELICITS, name="refund", arguments={"order": order}, **again or {})
    reply = gateway.http.post("/mcp", json=request["json"], headers=request["headers"] | headers).json()
    return reply.get("result") or reply["error"]


def test_a_cancellation_withdraws_that_clients_call_on_any_replica(serve, refunds, redis_url):
    here, there = (serve(tools=APPROVE, redis_url=redis_url) for _ in range(2))
    mine, another_clients = handshake(here), handshake(here)
    another_users = mine | {"x-user-id": "bob"}

    with (
        refunding(here, mine, "mine") as cancelled,
        refunding(here, another_clients, "B") as second,
        refunding(here, another_users, "C") as third,
    ):
        progress = [next(cancelled)["params"]["progress"] for _ in range(2)]
        assert there.http.post("/mcp", json=CANCEL, headers=mine).status_code == 202
        assert answers(cancelled) == []
        assert [each["arguments"]["order"] for each in there.approvals()] == ["B", "C"]
        for approval in there.approvals():
            there.approve(approval)
        assert answers(second) + answers(third) == ["Refunded B.", "Refunded C."]

    assert progress[0] < progress[1]
    assert sorted(refunds) == ["B", "C"]


def test_an_approval_that_races_with_the_cancellation_runs_nothing(serve, refunds):
    gateway = serve(tools=APPROVE)

    with refunding(gateway, ACCEPT, "first") as first:
        [approval] = gateway.approvals()
        gateway.http.post("/mcp", json=CANCEL, headers=ACCEPT)
        gateway.http.post(f"/api/approvals/{approval['id']}", json={"approve": True})
        assert answers(first) == []
    with refunding(gateway, ACCEPT, "again, under the same id") as second:
        gateway.approve(*gateway.approvals())
        assert answers(second) == ["Refunded again, under the same id."]

    assert refunds == ["again, under the same id"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_confirmation_is_an_elicitation(serve, refunds, mode):
    gateway = serve(tools=CONFIRM)
    users = {"yes": User(), "no": User("decline"), "dismissed": User("cancel"), "mute": None}

    results = {}
    for order, user in users.items():
        async with connected(gateway, mode=mode, options=user and user.options) as client:
            results[order] = await client.call_tool("refund", {"order": order})

    assert [order for order, result in results.items() if not result.is_error] == refunds == ["yes"]
    [question] = users["yes"].asked
    assert question.message == 'Run refund with these arguments?\n{\n  "order": "yes"\n}'
    assert "did not confirm" in text(results["no"])
    assert "has not declared elicitation" in text(results["mute"])


def test_a_confirmation_counts_once_for_its_own_caller_and_arguments(serve, refunds):
    gateway = serve(tools=CONFIRM)
    asked = round_of(gateway)

    assert round_of(gateway, asked, order="B2")["code"] == -32602
    assert round_of(gateway, asked, **{"x-user-id": "bob"})["code"] == -32602
    assert round_of(gateway, asked | {"inputRequests": {}})["requestState"] == asked["requestState"]
    assert refunds == []
    assert round_of(gateway, asked)["content"][0]["text"] == "Refunded A1."
    assert "answered already" in round_of(gateway, asked)["message"]
    assert refunds == ["A1"]


def test_a_client_cannot_answer_for_the_approver(serve, refunds):
    gateway = serve(tools={"refund": {"confirm": True, "approval": True}})
    headers = handshake(gateway, ELICITS)

    def accept(question_id):
        gateway.http.post("/mcp", json={"jsonrpc": "2.0", "id": question_id, "result": YES}, headers=headers)

    with refunding(gateway, headers, "A1") as messages:
        accept(next(messages)["id"])
        [approval] = eventually(gateway.approvals)
        accept(approval["id"])
        gateway.api("POST", f"/api/approvals/{approval['id']}", {"approve": False})
        [answer] = answers(messages)

    assert "not approved" in answer
    assert refunds == []


def test_a_new_client_that_leaves_after_confirming_withdraws_its_call(serve, refunds, redis_url):
    settings = {"tools": {"refund": {"confirm": True, "approval": True}}, "limits": {"keep_alive_seconds": 0.05}}
    here, there = (serve(redis_url=redis_url, **settings) for _ in range(2))
    asked = round_of(here)
    again = {"requestState": asked["requestState"], "inputResponses": dict.fromkeys(asked["inputRequests"], YES)}

    with there.http.stream(
        "POST", "/mcp", **modern("tools/call", ELICITS, name="refund", arguments={"order": "A1"}, **again)
    ):
        eventually(here.approvals)

    eventually(lambda: len(here.kit.gate) == 0)
    assert (here.approvals(), refunds) == ([], [])


def test_an_answer_to_a_replica_that_has_stopped_gets_an_error(serve, refunds, redis_url):
    here, there = (serve(tools=CONFIRM, redis_url=redis_url) for _ in range(2))
    asked = round_of(here)
    here.stop()

    assert "stopped while this call was under way" in round_of(there, asked)["message"]
    assert refunds == []


def test_a_question_that_nobody_answers_ends_its_call(serve, refunds):
    gateway = serve(tools=CONFIRM, approvals={"timeout": 0.3})
    asked = round_of(gateway)

    eventually(lambda: len(gateway.kit.gate) == 0)

    assert "timed out" in round_of(gateway, asked)["content"][0]["text"]
    assert refunds == []


def test_a_caller_who_is_over_their_rate_can_still_cancel(serve):
    gateway = serve(tools=APPROVE, keys=[{"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 1}])

    with refunding(gateway, ACCEPT, "A1") as messages:
        assert gateway.http.post("/mcp", json=rpc("ping"), headers=ACCEPT).status_code == 429
        assert gateway.http.post("/mcp", json=CANCEL, headers=ACCEPT).status_code == 202
        assert answers(messages) == []

    assert gateway.run(gateway.kit.approvals.pending()) == []


def test_a_stream_tells_of_a_changed_permission_and_ends_with_its_token(serve, monkeypatch):
    monkeypatch.setattr("gateway.api.mcp_server.changes._COMPARE_SECONDS", 0)
    gateway = serve(keys=[{"name": "web", "key": "web-secret-for-tests"}])
    browser = gateway.using(gateway.create_session("s1")["token"])

    with browser.http.stream("GET", "/mcp", headers=handshake(browser)) as response:
        notices = (json.loads(line[5:])["method"] for line in response.iter_lines() if line.startswith("data:"))
        gateway.disallow("refund", session="s1")
        assert next(notices) == "notifications/tools/list_changed"
        gateway.api("POST", "/api/sessions/s1/token")
        assert list(notices) == []
