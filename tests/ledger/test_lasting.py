"""What must reach the ledger once, although a run is put down, a process is killed, or the ledger is away."""

import threading
import time

import pytest

from gateway import tool
from tests.dashboard.pages import Page
from tests.ledger.test_faults import SLOW_TOOL
from tests.ledger.test_ledger import events, pick, requests, usage
from tests.support import runs
from tests.support.background import eventually
from tests.support.model import call, fail, say

MINE = {"x-request-id": "mine"}


@tool(side_effects=True, approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}"


@pytest.fixture(params=["sqlite", "redis"])
def stored(request):
    """The settings for each store."""
    return {"redis_url": request.getfixturevalue("redis_url")} if request.param == "redis" else {}


@pytest.fixture
def obstacle(tmp_path):
    """The ledger is down until this is removed."""
    (tmp_path / ".toolway/ledger.db").mkdir(parents=True)
    return tmp_path / ".toolway/ledger.db"


def sums(gateway):
    [row] = usage(gateway)
    return row["requests"], row["input_tokens"] + row["output_tokens"]


@pytest.mark.parametrize(("decision", "outcome"), [({"approve": True}, "ok"), ({"approve": False}, "refused")])
def test_a_background_call_that_waited_is_one_call_of_the_request_that_made_its_run(start, model, decision, outcome):
    gateway = start(refund)
    web = gateway.using("web-secret-for-tests")
    model.will(call("calculator", expression="1+1") + call("refund", order="A1"), say("Done"))
    response = runs.start(web, user="ann", extra_headers=MINE)
    [approval] = runs.waiting_for(web, response)
    eventually(lambda: [each["outcome"] for each in events(gateway, tool="refund")] == ["waiting"])
    asked = time.time()
    gateway.stop()
    gateway = start(refund)
    time.sleep(0.2)
    waited_ms = (time.time() - asked) * 1000

    gateway.api("POST", f"/api/approvals/{approval['id']}", decision)
    runs.ended(gateway.using("web-secret-for-tests"), response)

    [event] = events(gateway, tool="refund", kind="tool_call")
    assert pick(event, "outcome", "approver", "request_id") == (outcome, "ops", "mine")
    assert event["duration_ms"] >= event["waited_ms"] >= waited_ms
    record = gateway.api("GET", "/api/requests/mine")
    assert record["route"] == "POST /openai/v1/responses"
    assert pick(record, "status", "key", "user", "failed") == (200, "web", "ann", False)
    calls = {each["tool_name"]: each for each in record["tool_calls"]}
    assert (len(record["model_calls"]), len(record["tool_calls"]), calls["calculator"]["outcome"]) == (2, 2, "ok")
    assert pick(calls["refund"], "outcome", "approver", "waited_ms") == (outcome, "ops", event["waited_ms"])
    assert record["duration_ms"] >= record["model_calls"][1]["start_ms"] >= waited_ms
    assert [each["id"] for each in requests(gateway, model="agent")] == ["mine"]
    assert (sums(gateway), record["usd"]) == ((1, 30), pytest.approx(0.04))
    assert outcome in Page(gateway, "/request?id=mine").texts(".badge")


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/v1/responses/{}/cancel"), ("DELETE", "/api/sessions/s1"), ("DELETE", "/v1/conversations/s1")],
)
def test_a_call_whose_run_is_cancelled_no_longer_waits(start, model, method, path):
    gateway = start(refund)
    model.will(call("refund", order="A1"))
    response = runs.start(gateway, session="s1", extra_headers=MINE)
    runs.waiting_for(gateway, response)

    gateway.api(method, path.format(response.id))

    assert [each["outcome"] for each in events(gateway) if each["kind"] == "tool_call"] == ["cancelled"]
    record = gateway.api("GET", "/api/requests/mine")
    assert (record["failed"], record["error"], record["tool_calls"][0]["outcome"]) == (False, "cancelled", "cancelled")


def test_a_background_run_that_fails_is_a_failure_of_its_request(start, model):
    gateway = start()
    model.will(fail(400, "No such thing"))

    runs.ended(gateway, runs.start(gateway, extra_headers=MINE))

    [record] = requests(gateway, failed=True)
    assert (record["id"], record["status"], "No such thing" in record["message"]) == ("mine", 200, True)


def test_runs_under_one_id_stay_apart_and_a_streamed_one_joins_its_request(start, model):
    gateway = start()
    model.always(say("Hi"))

    for _ in range(2):
        list(runs.start(gateway, stream=True, extra_headers=MINE))

    eventually(lambda: [each["status"] for each in requests(gateway)] == [200, 200])
    assert [pick(each, "id", "input_tokens") for each in requests(gateway)] == [("mine", 10)] * 2
    assert sums(gateway) == (2, 30)
    assert Page(gateway, "/traffic").stats["Requests"] == "2"


def test_a_call_past_the_limit_of_a_step_is_in_the_trail(start, model):
    gateway = start(limits={"calls_per_step": 1})
    model.will(call("calculator", expression="1") + call("calculator", expression="2"), say("Done"))

    gateway.post_chat(model="agent")

    trail = {each["arguments"]["expression"]: each for each in events(gateway)}
    assert (trail["1"]["outcome"], trail["2"]["outcome"]) == ("ok", "denied")
    assert "calls_per_step" in trail["2"]["message"]


@pytest.mark.slow
def test_a_kill_at_step_15_loses_no_tokens_and_no_calls(spawn, serve, model, stored):
    settings = stored | {"agents": {"long": {"max_steps": 20}}}
    victim = spawn(**settings)
    killed = threading.Event()

    def count_to_15(request):
        done = len(runs.tool_results(request))
        reply = call("calculator", expression=str(done)) if done < 15 else say("Done")
        return reply.but(until=killed) if done == 14 else reply

    model.always(count_to_15)
    response = runs.start(victim, model="long", extra_headers=MINE)
    eventually(lambda: len(model.requests) == 15)
    victim.kill()
    killed.set()
    gateway = serve(**settings)

    assert runs.ended(gateway, response).gateway["usage"]["total_tokens"] == 240
    assert sums(gateway) == (1, 240)
    record = gateway.api("GET", "/api/requests/mine")
    assert (len(record["model_calls"]), len(record["tool_calls"]), len(events(gateway))) == (16, 15, 15)


@pytest.mark.slow
def test_a_kill_during_an_approved_call_keeps_its_approver(spawn, serve, model, tmp_path):
    (tmp_path / "pay.py").write_text(SLOW_TOOL)
    settings = {"plugins": ["pay.py"], "tools": {"pay": {"approval": True}}}
    victim = spawn(**settings)
    model.will(call("pay", seconds=60), say("It may have been paid."))
    response = runs.start(victim, extra_headers=MINE)
    [approval] = runs.waiting_for(victim, response)
    victim.api("POST", f"/api/approvals/{approval['id']}", {"approve": True, "reason": "Due"})
    eventually(lambda: "unfinished" in [each["outcome"] for each in events(victim)])

    victim.kill()
    gateway = serve(**settings)
    runs.ended(gateway, response)

    [event] = gateway.api("GET", "/api/audit?kind=tool_call&approver=default")["events"]
    [in_request] = gateway.api("GET", "/api/requests/mine")["tool_calls"]
    for row in (event, in_request):
        assert pick(row, "outcome", "approver", "reason") == ("unfinished", "default", "Due")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_side_effect_while_the_ledger_is_down_is_in_the_trail_later(spawn, serve, tmp_path, obstacle, stored, ending):
    (tmp_path / "pay.py").write_text(SLOW_TOOL)
    victim = spawn(plugins=["pay.py"], **stored)
    assert victim.call_tool("pay", {"seconds": 0})["result"]["success"]

    getattr(victim, ending)()
    obstacle.rmdir()
    gateway = serve(**stored)

    eventually(lambda: [pick(each, "tool_name", "outcome") for each in events(gateway)] == [("pay", "ok")])
    eventually(lambda: not gateway.run(gateway.kit.store.scan("ledger", "")))


@pytest.mark.slow
def test_usage_outlasts_a_stop_while_the_ledger_is_down(serve, model, obstacle):
    gateway = serve()
    model.always(say("Hi"))
    gateway.post_chat()
    runs.ended(gateway, runs.start(gateway))

    gateway.stop()
    obstacle.rmdir()
    gateway = serve()

    eventually(lambda: not gateway.run(gateway.kit.store.scan("ledger", "")))
    assert (sums(gateway), gateway.api("GET", "/api/ledger")["lost"]) == ((2, 30), 0)
