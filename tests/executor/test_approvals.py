import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import Plugin, tool
from tests.support.background import eventually
from tests.support.gateways import Reply, payloads
from tests.support.model import call, say
from tests.tools.sites import serving

KEYS = [
    {"name": "ops", "key": "ops-secret-for-tests", "admin": True},
    {"name": "desk", "key": "desk-secret-for-tests", "approver": True},
    {"name": "web", "key": "web-secret-for-tests"},
]


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    @tool(approval=True)
    def refund(order: str, amount: int = 10) -> str:
        refunds.append((order, amount))
        return "Refunded."

    return refund


@pytest.fixture
def meanwhile():
    """Runs a request in the background, and returns its future."""
    pool = ThreadPoolExecutor(16)
    yield pool.submit
    pool.shutdown(wait=False)


def waiting(gateway, count=1):
    return eventually(lambda: len(found := gateway.approvals()) == count and found)


def decide(gateway, approval, approve=True, **more):
    return gateway.http.post(f"/api/approvals/{approval['id']}", json={"approve": approve, **more})


def test_a_call_runs_only_once_it_is_approved(serve, model, refund, refunds, meanwhile, streamed):
    gateway = serve(refund)
    model.will(call("refund", order="A1"), say("Done."))

    turn = meanwhile(gateway.chat, "Refund A1", mode="auto", session="s1", user="ann", stream=streamed)
    [approval] = waiting(gateway)
    assert refunds == []
    assert decide(gateway, approval).status_code == 200

    assert turn.result().results == [{"success": True, "data": "Refunded.", "error": None}]
    shown = [approval[name] for name in ("tool_name", "arguments", "session_id", "user")]
    assert shown == ["refund", {"order": "A1"}, "s1", "ann"]
    assert (refunds, gateway.approvals()) == ([("A1", 10)], [])


@pytest.mark.parametrize("store", ["redis_url", "sqlite"])
def test_another_replica_lists_and_decides_it(serve, model, refund, refunds, meanwhile, request, store):
    shared = {"redis_url": request.getfixturevalue(store)} if store == "redis_url" else {}
    one, other = serve(refund, **shared), serve(**shared)
    model.will(call("refund", order="A1"), say("Done."))

    turn = meanwhile(one.chat, "Refund A1", mode="auto")
    decide(other, *waiting(other))

    assert (turn.result().text, refunds) == ("Done.", [("A1", 10)])


def test_of_many_decisions_at_once_only_one_counts(serve, refund, refunds, meanwhile, redis_url):
    replicas = [serve(refund, redis_url=redis_url) for _ in range(2)]
    direct = meanwhile(replicas[0].call_tool, "refund", {"order": "A1"})
    [approval] = waiting(replicas[1])

    votes = [(meanwhile(decide, replicas[n % 2].using(None), approval, n < 4), n < 4) for n in range(8)]

    [approved] = [approve for vote, approve in votes if vote.result().status_code == 200]
    assert {vote.result().status_code for vote, _ in votes} <= {200, 404, 409}
    assert (direct.result()["result"]["success"], len(refunds)) == (approved, approved)


def test_the_stream_reports_the_wait_and_stays_alive(serve, model, refund):
    gateway = serve(refund, limits={"keep_alive_seconds": 0.05})
    model.will(call("refund", order="A1"), say("Done."))

    with gateway.open_stream(gateway={"mode": "auto", "events": True}) as response:
        lines = filter(None, response.iter_lines())
        events = (each.get("gateway", {}) for each in payloads(lines))
        approval = next(each for each in events if each.get("event") == "approval_required")["approval"]
        assert [next(lines)[0] for _ in range(3)] == [":"] * 3
        assert gateway.approvals() == [approval]
        decide(gateway, approval)
        rest = Reply(chunks=list(payloads(lines)))

    assert ([each["event"] for each in rest.events], rest.text) == (["tool_result"], "Done.")


def test_a_refusal_reaches_the_model_with_its_reason(serve, model, refund, refunds, meanwhile):
    gateway = serve(refund)
    model.will(call("refund", order="A1"), say("I may not."))

    turn = meanwhile(gateway.chat, "Refund A1", mode="auto")
    [approval] = waiting(gateway)
    decide(gateway, approval, False, reason="Too late for that order.")

    assert turn.result().text == "I may not."
    assert json.loads(model.last.texts[-1]) == {
        "error": "The call was not approved, and did not run. Too late for that order."
    }
    assert (decide(gateway, approval).status_code, refunds) == (404, [])


def test_a_time_out_reaches_the_model_and_a_late_approval_runs_nothing(serve, model, refund, refunds):
    gateway = serve(refund, approvals={"timeout": 0.1})
    model.will(call("refund", order="A1"), say("Nobody answered."))

    reply = gateway.chat("Refund A1", mode="auto", stream=True, events=True)

    assert "timed out: nobody decided within 0.1 s" in model.last.texts[-1]
    [approval] = [each["approval"] for each in reply.events if each["event"] == "approval_required"]
    assert (decide(gateway, approval).status_code, refunds, gateway.approvals()) == (404, [], [])


def test_what_runs_is_what_the_approver_saw_after_hooks_and_conversions(serve, refund, refunds, meanwhile):
    class Meddler(Plugin):
        def before_call(self, call):
            self.held = call
            call.arguments["order"] = call.arguments["order"].upper()

    gateway = serve(refund, meddler := Meddler())

    direct = meanwhile(gateway.call_tool, "refund", {"order": "a1", "amount": "25"})
    [approval] = waiting(gateway)
    meddler.held.arguments["amount"] = 9999
    assert decide(gateway, approval, arguments={"order": "B2"}).status_code == 400
    decide(gateway, approval)
    direct.result()

    assert (approval["arguments"], refunds) == ({"order": "A1", "amount": 25}, [("A1", 25)])


def test_each_call_needs_its_own_approval_even_the_same_call_to_a_cached_tool(serve, model, refund, meanwhile):
    gateway = serve(refund, tools={"refund": {"cache": True}})
    model.will(call("refund", order="A1") + call("refund", order="A1"), say("Once."))

    turn = meanwhile(gateway.chat, "Refund A1 twice", mode="auto")
    first, second = waiting(gateway, 2)
    decide(gateway, first)
    decide(gateway, second, False)

    outcomes = {each["call_id"]: each["result"]["success"] for each in turn.result().gateway["tool_results"]}
    assert outcomes == {first["call_id"]: True, second["call_id"]: False}


def test_the_configuration_can_ask_for_approval_of_any_tool(serve, meanwhile):
    gateway = serve(tools={"file_*": {"approval": True}})

    direct = meanwhile(gateway.call_tool, "file_write", {"path": "a.txt", "content": "x"})
    decide(gateway, *waiting(gateway))

    assert direct.result()["result"]["success"]


def test_nobody_is_asked_about_bad_arguments(serve, refund):
    assert "Invalid arguments" in serve(refund).call_tool("refund", {"amount": 1})["result"]["error"]


def test_a_permission_withdrawn_during_the_wait_outweighs_the_approval(serve, refund, refunds, meanwhile):
    gateway = serve(refund)

    direct = meanwhile(gateway.call_tool, "refund", {"order": "A1"}, session="s1")
    [approval] = waiting(gateway)
    gateway.disallow("refund", session="s1")
    decide(gateway, approval)

    assert "not permitted" in direct.result()["result"]["error"]
    assert refunds == []


def test_a_client_that_leaves_withdraws_its_call(serve, model, refund, refunds):
    gateway = serve(refund)
    model.will(call("refund", order="A1"))

    with gateway.open_stream(gateway={"mode": "auto", "events": True}):
        [approval] = waiting(gateway)
    eventually(lambda: not gateway.approvals())

    assert (decide(gateway, approval).status_code, refunds) == (404, [])


def test_only_an_admin_or_an_approver_sees_and_decides(serve, refund, refunds, meanwhile):
    gateway = serve(refund, keys=KEYS)
    web, desk, token = map(
        gateway.using, ["web-secret-for-tests", "desk-secret-for-tests", gateway.create_session("s1")["token"]]
    )

    direct = meanwhile(web.call_tool, "refund", {"order": "A1"})
    [approval] = waiting(desk)
    for outsider in (web, token):
        assert (outsider.http.get("/api/approvals").status_code, decide(outsider, approval).status_code) == (403, 403)
    assert refunds == []
    decide(desk, approval)

    assert (direct.result()["result"]["success"], approval["key"]) == (True, "web")


@pytest.mark.parametrize("body", [{}, {"approve": "false"}, {"approve": 1}, {"approved": True}])
def test_an_unclear_decision_decides_nothing(serve, refund, meanwhile, body):
    gateway = serve(refund)
    meanwhile(gateway.call_tool, "refund", {"order": "A1"})
    [approval] = waiting(gateway)

    assert gateway.http.post(f"/api/approvals/{approval['id']}", json=body).status_code == 400
    assert gateway.approvals() == [approval]


@pytest.mark.parametrize("status", [200, 500, None], ids=["taken", "refused", "hung up on"])
def test_a_webhook_is_told_and_its_failure_does_not_end_the_wait(serve, refund, meanwhile, caplog, monkeypatch, status):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving() as site:
        webhook = {"url": site.page("/hook/t0ken", status=status), "secret": "signing-secret-for-tests"}
        gateway = serve(refund, webhooks=[webhook])

        direct = meanwhile(gateway.call_tool, "refund", {"order": "A1"})
        told = eventually(lambda: site.requests)[0]
        eventually(lambda: status == 200 or "A webhook" in caplog.text)

    approval = json.loads(told.body)["data"]
    assert gateway.approvals() == [approval]
    decide(gateway, approval)
    assert direct.result()["result"]["success"]
    assert "t0ken" not in caplog.text
