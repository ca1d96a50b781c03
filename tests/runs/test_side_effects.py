"""No retry repeats a side effect: 424, and `Idempotency-Key`."""

import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import openai
import pytest

from gateway import MemoryStore
from gateway.config import KeySettings
from tests.support.apis import every_api
from tests.support.background import eventually
from tests.support.gateways import payloads, user
from tests.support.model import call, chunk, fail, say, stream

api = every_api()

KEY = {"idempotency-key": "order-1"}


def test_a_turn_that_fails_after_a_side_effect_is_a_424_that_the_sdk_does_not_retry(shop, model, streamed):
    model.will(call("pay", amount=5), fail(503, "Overloaded."))
    client = shop.open().openai.with_options(max_retries=2)

    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(model="agent", messages=[user("Go")], stream=streamed)

    response = caught.value.response
    assert (response.status_code, response.headers["x-should-retry"], shop.paid) == (424, "false", [5])
    assert "(pay)" in caught.value.body["message"]
    assert "Overloaded." in caught.value.body["message"]
    assert [each["result"]["data"] for each in response.json()["gateway"]["tool_results"]] == ["paid 5"]


def test_once_a_stream_has_begun_the_424_is_its_last_chunk(shop, model):
    model.will(say("Paying.") + call("pay"), fail(503))

    *_, last = payloads(shop.open().post_chat(model="agent", stream=True).text.splitlines())

    assert (last["error"]["code"], len(last["gateway"]["tool_results"])) == ("side_effects_ran", 1)


def test_a_turn_that_changed_nothing_keeps_its_own_status(shop, model):
    model.will(call("echo") + call("pay", amount="many"), fail(429, headers={"retry-after": "7"}))

    response = shop.open().post_chat(model="agent")

    assert (response.status_code, response.headers["retry-after"]) == (429, "7")


def test_running_out_of_time_after_a_side_effect_is_a_424(shop, model):
    model.will(call("pay") + call("wait"))

    response = shop.open(limits={"turn_seconds": 1.5}).post_chat(model="agent")

    assert (response.status_code, shop.cancelled) == (424, ["wait"])
    assert "limits.turn_seconds" in response.json()["error"]["message"]


def test_a_fault_of_the_gateways_own_after_a_side_effect_is_a_424(shop, model, streamed):
    class BrokenStore(MemoryStore):
        async def commit(self, *changes):
            if shop.paid:
                raise RuntimeError("private detail")
            return await super().commit(*changes)

    model.will(call("pay", amount=5))

    response = shop.open(store=BrokenStore()).post_chat(model="agent", stream=streamed, gateway={"session_id": "s"})

    assert (response.status_code, response.headers["x-should-retry"], shop.paid) == (424, "false", [5])
    assert "private detail" not in response.text


def test_with_a_session_the_same_request_resumes_after_the_side_effect(shop, model):
    gateway = shop.open()
    model.will(call("pay"), fail(503), say("Paid."))

    assert gateway.post_chat("Go", model="agent", gateway={"session_id": "s"}).status_code == 424
    reply = gateway.chat("Go", model="agent", session="s", tool_choice="required")

    assert (reply.text, shop.paid, model.last.roles) == ("Paid.", [1], ["system", "user", "assistant", "tool"])
    assert "tool_choice" not in model.last


def test_an_sdks_retry_of_a_request_that_it_gave_up_on_gets_424(shop, model):
    gateway = shop.open()
    model.will(call("pay"), say("Paid at last.").but(until=threading.Event()))
    with gateway.open_stream(model="agent", headers={"x-stainless-retry-count": "0"}):
        pass

    retried = gateway.post_chat(model="agent", stream=True, headers={"x-stainless-retry-count": "1"})

    assert (retried.status_code, shop.paid) == (424, [1])


def as_try(number, session=None):
    return {"x-stainless-retry-count": str(number)} | ({"x-session-id": session} if session else {})


@pytest.mark.slow
@pytest.mark.parametrize(("session", "last"), [(None, say("Paid.")), ("s", say("Paid.")), (None, fail(400))])
def test_an_sdks_retry_of_a_request_whose_reply_was_lost_gets_424(shop, model, session, last):
    gateway = shop.open()
    model.will(call("pay"), last, call("pay"), say("Paid again."))
    gateway.post_chat("Pay", model="agent", headers=as_try(0, session))

    retried = gateway.post_chat("Pay", model="agent", headers=as_try(1, session))

    assert (retried.status_code, "Paid." in retried.text, shop.paid) == (424, False, [1])
    assert gateway.post_chat("Pay", model="agent", headers=as_try(0, session)).status_code == 200
    assert shop.paid == [1, 1]


def status_of_call(gateway, name, number, session=None, user="ann", **arguments):
    """Of that try at a direct call."""
    headers = as_try(number, session) | {"x-user-id": user}
    return gateway.http.post(f"/api/tools/{name}", json={"arguments": arguments}, headers=headers).status_code


@pytest.mark.parametrize("session", [None, "s"])
def test_an_sdks_retry_of_a_direct_call_gets_424_only_after_a_side_effect(shop, session):
    status = partial(status_of_call, shop.open(), session=session)

    assert [status("pay", 0), status("pay", 1), status("pay", 2)] == [200, 424, 424]
    assert [status("echo", 0), status("echo", 1)] == [200, 200]
    assert shop.paid == [1]
    assert [status("pay", 0), status("pay", 1, user="bob"), status("pay", 1, amount=2)] == [200, 200, 200]
    assert shop.paid == [1, 1, 1, 2]


@pytest.mark.slow
def test_the_retry_of_a_direct_call_that_was_one_too_many_runs(shop):
    key = {"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 1}
    gateway = shop.open(keys=[key])
    pay = partial(status_of_call, gateway, "pay")

    assert [pay(0), pay(0)] == [200, 429]
    gateway.kit.access.keyring.replace([KeySettings(**key | {"requests_per_minute": 100})])
    assert (pay(1), pay(2), shop.paid) == (200, 424, [1, 1])


@pytest.mark.slow
def test_a_429_of_another_tool_does_not_let_a_direct_calls_retry_run_again(shop):
    key = {"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 1}
    gateway = shop.open(keys=[key])
    status = partial(status_of_call, gateway)

    assert [status("pay", 0), status("echo", 0)] == [200, 429]
    gateway.kit.access.keyring.replace([KeySettings(**key | {"requests_per_minute": 100})])
    assert (status("pay", 1), shop.paid) == (424, [1])


@pytest.mark.slow
def test_in_a_session_an_sdks_retry_goes_on_with_the_turn_that_it_gave_up_on(shop, model):
    gateway = shop.open()
    asked = {"model": "agent", "stream": True}
    model.will(call("pay"), say("Paid."), call("pay"), say("Late.").but(until=threading.Event()), say("Paid again."))
    gateway.post_chat(**asked, headers=as_try(0, "s"))
    with gateway.open_stream(model="agent", headers=as_try(0, "s")):
        pass
    eventually(lambda: not gateway.kit.gate)

    retried = gateway.post_chat(**asked, headers=as_try(1, "s"))

    assert (retried.status_code, shop.paid) == (200, [1, 1])


@pytest.mark.slow
def test_under_a_rate_limit_a_retry_runs_again_only_if_it_may_follow_a_429(shop, model):
    key = {"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 2}
    gateway = shop.open(keys=[key])
    model.will(call("pay"), say("Paid."), call("pay"), say("Paid again."))

    def pay(number):
        return gateway.post_chat("Pay", model="agent", headers=as_try(number)).status_code

    assert [pay(0), pay(1), pay(0)] == [200, 424, 429]
    gateway.kit.access.keyring.replace([KeySettings(**key | {"requests_per_minute": 100})])
    assert (pay(1), pay(2), shop.paid) == (200, 424, [1, 1])


@pytest.mark.slow
def test_a_429_of_another_request_does_not_let_a_retry_run_again(shop, model):
    key = {"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 1}
    gateway = shop.open(keys=[key])
    model.will(call("pay"), say("Paid."))
    gateway.post_chat("Pay", model="agent", headers=as_try(0))
    assert gateway.post_chat("Something else", model="agent", headers=as_try(0)).status_code == 429
    gateway.kit.access.keyring.replace([KeySettings(**key | {"requests_per_minute": 100})])

    retried = gateway.post_chat("Pay", model="agent", headers=as_try(1))

    assert (retried.status_code, shop.paid) == (424, [1])


@pytest.mark.slow
def test_the_retry_of_a_request_that_found_the_gateway_full_runs(shop, model):
    gateway = shop.open(limits={"concurrent_turns": 1})
    model.will(
        call("pay"), say("Paid."), say("Busy now.").but(until=threading.Event()), call("pay"), say("Paid again.")
    )
    gateway.post_chat("Pay", model="agent", headers=as_try(0))
    eventually(lambda: not gateway.kit.gate)
    with gateway.open_stream():
        assert gateway.post_chat("Pay", model="agent", headers=as_try(0)).status_code == 503
    eventually(lambda: not gateway.kit.gate)

    retried = gateway.post_chat("Pay", model="agent", headers=as_try(1))

    assert (retried.status_code, shop.paid) == (200, [1, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tries", "winner", "statuses"), [((0, 1), 0, [200, 424]), ((0, 1), 1, [424, 200]), ((0, 0), 1, [200, 200])]
)
def test_of_a_first_try_that_a_proxy_keeps_running_and_its_retry_only_one_pays(shop, model, tries, winner, statuses):
    gateway = shop.open()
    signals = [threading.Event(), threading.Event()]
    model.will(*(call("pay").but(until=signal) for signal in signals))
    model.always(say("Paid."))

    with ThreadPoolExecutor() as pool:
        sent = []
        for number in tries:
            sent.append(pool.submit(gateway.post_chat, "Pay", model="agent", headers=as_try(number)))
            eventually(lambda: len(model.requests) == len(sent))
        for index in (winner, 1 - winner):
            signals[index].set()
            sent[index].result()

    assert [each.result().status_code for each in sent] == statuses
    assert gateway.post_chat("Pay", model="agent", headers=as_try(2)).status_code == 424
    assert len(shop.paid) == statuses.count(200)


@pytest.mark.slow
def test_in_a_session_a_retry_that_queued_behind_its_first_try_gets_424(shop, model):
    gateway = shop.open()
    model.will(call("pay"), call("wait"), say("Paid."))

    with ThreadPoolExecutor() as pool:
        first = pool.submit(gateway.post_chat, "Pay", model="agent", headers=as_try(0, "s"))
        shop.waiting.wait()
        retried = pool.submit(gateway.post_chat, "Pay", model="agent", headers=as_try(1, "s"))
        eventually(lambda: len(gateway.kit.gate) == 2)
        shop.go_on.set()

    assert (first.result().status_code, retried.result().status_code, shop.paid) == (200, 424, [1])


@pytest.mark.parametrize("session", [None, pytest.param("s", marks=pytest.mark.slow)])
def test_an_sdks_retry_is_not_mistaken_for_one_of_an_earlier_request(shop, model, session):
    gateway = shop.open()
    client = gateway.openai.with_options(max_retries=1, default_headers={"x-session-id": session} if session else {})
    model.will(call("pay"), say("Paid."), fail(503, headers={"retry-after-ms": "1"}), call("pay"), say("Paid again."))
    client.chat.completions.create(model="agent", messages=[user("Pay")])
    eventually(lambda: not gateway.kit.gate)

    reply = client.chat.completions.create(model="agent", messages=[user("Pay")])

    assert (reply.choices[0].message.content, shop.paid) == ("Paid again.", [1, 1])


@pytest.mark.parametrize("mode", ["standard", "auto"])
def test_a_key_replays_the_stored_reply_even_after_a_restart(shop, model, streamed, mode):
    model.will(*[call("pay")] * (mode == "auto"), say("Paid."))
    asked = {"headers": KEY, "stream": streamed, "gateway": {"mode": mode}}

    first, again = shop.open().post_chat(**asked), shop.open().post_chat(**asked)

    assert (again.status_code, again.content) == (200, first.content)
    assert again.headers["content-type"] == first.headers["content-type"]
    assert ("idempotent-replayed" in first.headers, again.headers["idempotent-replayed"]) == (False, "true")


@pytest.mark.parametrize("replicas", [1, 2])
def test_requests_under_one_key_wait_for_the_turn_in_flight(shop, model, request, replicas):
    config = {"redis_url": request.getfixturevalue("redis_url")} if replicas > 1 else {}
    gateways = [shop.open(**config) for _ in range(replicas)]
    model.will(call("pay") + call("wait"), say("Paid."))

    with ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(gateways[n % replicas].post_chat, model="agent", headers=KEY) for n in range(4)]
        eventually(lambda: shop.waiting.is_set() and sum(len(each.kit.gate) for each in gateways) == 4)
        other = gateways[-1].post_chat("Something else", model="agent", headers=KEY)
        shop.go_on.set()

    assert len({each.result().content for each in sent}) == 1
    assert (sent[0].result().status_code, shop.paid) == (200, [1])
    assert (other.status_code, other.json()["error"]["code"]) == (422, "idempotency_key_reused")


def test_a_repeat_is_the_same_request_whatever_its_cache_control(gateway, model):
    model.will(say("Once."))
    gateway.chat("Hi", headers=KEY)

    assert gateway.chat("Hi", headers=KEY | {"cache-control": "no-cache"}).text == "Once."


def test_a_key_covers_the_gateways_headers_and_is_private_to_its_caller(gateway, model):
    model.will(say("For Ann."), say("For Bob."))
    gateway.chat("Hi", headers=KEY | {"x-user-id": "ann"})

    assert gateway.chat("Hi", headers=KEY | {"x-user-id": "bob"}).text == "For Bob."
    assert gateway.post_chat(headers=KEY | {"x-user-id": "ann", "x-tool-mode": "auto"}).status_code == 422
    assert gateway.post_chat(headers={"idempotency-key": "k" * 257}).status_code == 400


@pytest.mark.parametrize("mode", ["standard", "auto"])
@pytest.mark.parametrize(
    "failure",
    [fail(503), stream({"error": {"message": "Down."}}), stream(chunk({"content": "Half"}))],
    ids=["status", "error chunk", "cut off"],
)
def test_a_failure_is_not_replayed(gateway, model, mode, failure):
    model.will(failure, say("Whole."))
    gateway.post_chat(headers=KEY, stream=True, gateway={"mode": mode})

    assert gateway.chat("Hi", headers=KEY, stream=True, mode=mode).text == "Whole."


def test_a_424_is_repeated_under_its_key(shop, model):
    gateway = shop.open()
    model.will(call("pay"), fail(503))

    first, again = (gateway.post_chat(model="agent", headers=KEY) for _ in range(2))

    assert (first.status_code, again.status_code, shop.paid) == (424, 424, [1])
    assert again.json()["gateway"] == first.json()["gateway"]


CRASHING = """
    import os, signal
    from gateway import tool

    @tool()
    async def pay() -> None:
        with open("ledger", "a") as ledger:
            ledger.write("paid\\n")
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("store", ["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
def test_a_retry_after_a_crash_in_the_middle_of_a_side_effect_gets_424(spawn, serve, model, tmp_path, request, store):
    (tmp_path / "bank.py").write_text(textwrap.dedent(CRASHING))
    config = {"redis_url": request.getfixturevalue("redis_url")} if store == "redis" else {}
    model.will(call("pay"))
    with pytest.raises(httpx.TransportError):
        spawn(plugins=["bank.py"], **config).post_chat(model="agent", headers=KEY)

    response = serve(**config).post_chat(model="agent", headers=KEY)

    assert (response.status_code, response.headers["x-should-retry"]) == (424, "false")
    assert "(pay)" in response.json()["error"]["message"]
    assert (tmp_path / "ledger").read_text() == "paid\n"
