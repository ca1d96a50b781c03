"""Real processes that are killed or stopped in the middle of a turn."""

import itertools
import shutil
import threading
from contextlib import closing, suppress
from pathlib import Path

import httpx
import openai
import pytest
import redis

from tests.support.background import eventually
from tests.support.gateways import InProcess, OwnProcess, write_config
from tests.support.model import call, say
from tests.support.runs import ended, events_of, start, tool_results, waiting_for

pytestmark = pytest.mark.slow

DEAD = (openai.APIConnectionError, httpx.TransportError)
TOOLS = {"plugins": ["doomed.py"]}


@pytest.fixture(autouse=True)
def doomed(tmp_path):
    shutil.copy(Path(__file__).with_name("doomed.py"), tmp_path)


def payments(folder):
    return (folder / "paid").read_text().split() if (folder / "paid").exists() else []


def three_steps(request):
    return [say("Looking.") + call("look"), call("pay"), say("It is paid.")][len(tool_results(request))]


def see_it_through(gateway, seen):
    """Start the turn, or join it again. Approve its call, and add its events to `seen`."""
    if not seen:
        response = start(gateway, session="s", events=True, extra_headers={"idempotency-key": "k"})
        seen.append({"response": response.to_dict(), "sequence_number": -1})
    for approval in gateway.approvals():
        gateway.http.post(f"/api/approvals/{approval['id']}", json={"approve": True})
    after = seen[-1]["sequence_number"]
    for event in gateway.openai.responses.retrieve(seen[0]["response"]["id"], stream=True, starting_after=after):
        seen.append(event.to_dict())
        if approval := seen[-1].get("gateway", {}).get("approval"):
            gateway.http.post(f"/api/approvals/{approval['id']}", json={"approve": True})


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_kill_at_every_stored_point(store, model, tmp_path, request):
    """Between two writes nothing is stored, so the moment before each write stands for the one after the last."""
    model.always(three_steps)
    outcomes = set()
    for point in itertools.count():  # the order of writes varies a little, so 0 makes sure of the riskiest moment
        folder = tmp_path / str(point)
        settings = TOOLS | {"tools": {"pay": {"approval": True}}}
        if store == "redis":
            request.getfixturevalue("shared_redis").flush()
            settings["redis_url"] = request.getfixturevalue("shared_redis").url
        config = write_config(folder, model, settings)
        shutil.copy(tmp_path / "doomed.py", folder)
        victim, seen = OwnProcess(folder, env={"DIE_AT": str(point)}), []
        try:
            with suppress(*DEAD):
                see_it_through(victim, seen)
            has_survived = bool(seen) and seen[-1].get("type") == "response.completed"
        finally:
            victim.kill()
        if store == "redis":
            forget_leases(settings["redis_url"])
        survivor = InProcess(config, (), None)
        try:
            outcomes.add(check_the_end(survivor, seen, folder))
        finally:
            survivor.stop()
        if has_survived:
            break

    assert point > 20
    assert outcomes == {"never queued", "paid", "unknown"}


def forget_leases(url):
    """As time would. The benchmark waits for that."""
    with closing(redis.Redis.from_url(url)) as client:
        for name in client.scan_iter("toolway:lease:*"):
            client.delete(name)


def check_the_end(gateway, seen, folder):
    try:
        see_it_through(gateway, seen)
    except (openai.BadRequestError, openai.ConflictError):
        # It died while it took the turn in. The client is told so, and the turn either runs once or not at all.
        for approval in eventually(lambda: gateway.approvals() or (is_free(gateway) and [None])):
            if approval:
                gateway.approve(approval)
        eventually(lambda: is_free(gateway))
        assert len(payments(folder)) <= 1
        return "never queued"
    response = gateway.openai.responses.retrieve(seen[0]["response"]["id"])
    assert (response.status, response.output_text) == ("completed", "Looking.It is paid."), folder
    assert seen[1:] == events_of(gateway, response)
    assert is_free(gateway)
    check_the_ledger(gateway)
    messages = gateway.run(history(gateway))
    assert [message["role"] for message in messages] == ["user", *("assistant", "tool") * 2, "assistant"]
    if "outcome is unknown" in messages[-2]["content"]:
        assert len(payments(folder)) <= 1
        return "unknown"
    assert ("Paid." in messages[-2]["content"], len(payments(folder))) == (True, 1)
    return "paid"


def check_the_ledger(gateway):
    """A step that was lost is paid for again. No other is counted twice, and none is missing."""
    [row] = gateway.api("GET", "/api/usage")["rows"]
    assert (row["requests"], row["input_tokens"]) in [(1, 30), (1, 40)]
    trail = gateway.api("GET", "/api/audit?kind=tool_call")["events"]
    assert sorted(each["tool_name"] for each in trail) in (["look", "pay"], ["look", "look", "pay"])
    assert "waiting" not in [each["outcome"] for each in trail]


def is_free(gateway):
    return gateway.api("GET", "/api/sessions/s")["response_id"] is None


async def history(gateway):
    return await (await gateway.kit.sessions.get_session("s")).get_messages()


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_call_in_flight_runs_again_only_if_it_is_idempotent(spawn, serve, model, tmp_path, idempotent):
    settings = TOOLS | {"tools": {"pay": {"idempotent": idempotent}}}
    victim, go_on = spawn(env={"DIE_IN_PAY": "1"}, **settings), threading.Event()
    model.will(call("pay").but(until=go_on), say("Done."))
    response = start(victim)
    go_on.set()
    victim.process.wait(60)

    assert ended(serve(**settings), response).status == "completed"
    assert payments(tmp_path) == ["call_1"] * (2 if idempotent else 1)
    assert ("Paid." if idempotent else "outcome is unknown") in tool_results(model.last)[0]


def test_a_reply_that_was_cut_is_asked_again_and_marked(spawn, serve, model):
    victim = spawn()
    model.will(say("Half a thought").but(until=threading.Event()), say("A whole one."))
    with start(victim, stream=True) as stream:
        before = list(itertools.takewhile(lambda event: event.type != "response.output_text.delta", stream))
    victim.kill()

    events = events_of(serve(), before[0].response)

    [mark] = [each["gateway"] for each in events if "gateway" in each]
    assert mark == {"event": "abandoned", "item_ids": [before[-1].item_id]}
    assert events[: len(before)] == [each.to_dict() for each in before]
    assert [item["content"][0]["text"] for item in events[-1]["response"]["output"]] == ["A whole one."]


def test_a_turn_that_keeps_killing_its_worker_fails(spawn, serve, model, tmp_path):
    settings = TOOLS | {"tools": {"pay": {"idempotent": True}}, "limits": {"run_tries": 2}}
    victim, go_on = spawn(env={"DIE_IN_PAY": "1"}, **settings), threading.Event()
    model.will(call("pay").but(until=go_on))
    response = start(victim, session="s")
    go_on.set()
    victim.process.wait(60)
    for _ in range(2):
        with suppress(AssertionError):  # it may die before it has said that it is ready
            spawn(env={"DIE_IN_PAY": "1"}, **settings).process.wait(60)

    survivor = serve(**settings)

    assert "run_tries" in ended(survivor, response).error.message
    assert len(payments(tmp_path)) == 3
    assert "may or may not" in survivor.entries("s")[-1]["message"]["content"]


@pytest.mark.parametrize("url", ["redis_url", "cluster_url"])
def test_on_sigterm_a_side_effect_finishes_and_another_replica_goes_on(spawn, serve, model, tmp_path, url, request):
    settings = TOOLS | {"redis_url": request.getfixturevalue(url), "limits": {"run_tries": 1}}
    leaving = spawn(**settings)
    (tmp_path / "hold").touch()
    model.always(lambda asked: say("It is paid.") if tool_results(asked) else call("pay"))
    response = start(leaving)
    eventually(lambda: payments(tmp_path))
    staying = serve(**settings)

    leaving.process.terminate()
    eventually(lambda: "Stopping" in leaving.log)
    (tmp_path / "hold").unlink()

    assert (ended(staying, response).output_text, leaving.process.wait(60)) == ("It is paid.", 0)
    assert ("Paid." in tool_results(model.last)[0], len(payments(tmp_path))) == (True, 1)


def test_a_revoked_key_does_not_get_its_turn_back(serve, model):
    keys = [
        {"name": "ops", "key": "ops-secret-for-tests", "admin": True},
        {"name": "web", "key": "old-secret-for-tests"},
    ]
    first = serve(keys=keys)
    model.will(say("Never heard").but(until=threading.Event()))
    response = start(first.using("old-secret-for-tests"))
    eventually(lambda: model.requests)
    first.stop()

    second = serve(keys=[keys[0]])
    heir = second.using(second.api("POST", "/api/keys", {"name": "web", "reuse_name": True})["key"])

    assert "revoked" in ended(heir, response).error.message


def test_a_payment_in_a_turn_with_a_client_is_on_record_for_the_retry(spawn, serve, model, tmp_path):
    model.will(call("pay"), say("I must check first."))
    with pytest.raises(openai.APIConnectionError):
        spawn(env={"DIE_IN_PAY": "1"}, **TOOLS).chat("Pay", model="agent", session="s")

    serve(**TOOLS).chat("Pay", model="agent", session="s")

    assert model.last.roles == ["system", "user", "assistant", "tool"]
    assert ("may or may not" in model.last.texts[-1], len(payments(tmp_path))) == (True, 1)


def test_the_approval_of_a_killed_turn_cannot_be_given(spawn, serve, model):
    settings = TOOLS | {"tools": {"pay": {"approval": True}}}
    victim, other = spawn(**settings), serve(**settings)
    model.will(call("pay"), call("pay"), say("Paid."))
    with victim.open_stream(model="agent", gateway={"events": True}):
        [doomed] = eventually(other.approvals)
        victim.kill()
    response = start(other)
    [living] = waiting_for(other, response)

    answer = other.http.post(f"/api/approvals/{doomed['id']}", json={"approve": True})

    assert (answer.status_code, "can no longer run" in answer.text, other.approvals()) == (404, True, [living])
    other.approve(living)
    assert ended(other, response).status == "completed"
