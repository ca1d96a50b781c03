"""A history is a path of runs. Two runs with one parent share nothing that comes after it."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from gateway import tool
from tests.support.background import eventually
from tests.support.gateways import user
from tests.support.model import call, fail, say, whole
from tests.support.runs import ended, start, tool_results, waiting_for
from tests.support.stores import WatchedRedis, WatchedSqlite, WatchedStore
from tests.support.wire import post_response, respond

PLAIN = {"agents": {"agent": {"system_prompt": ""}}}


on_every_store = pytest.mark.parametrize(
    "kind", ["memory", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sqlite", "redis"))]
)


@pytest.fixture
def kind():
    return "memory"


@pytest.fixture
def new_store(kind, request, tmp_path):
    """Each one that it gives has the same records, as after a restart."""
    if kind == "redis":
        return partial(WatchedRedis, request.getfixturevalue("redis_url"))
    if kind == "sqlite":
        return partial(WatchedSqlite, tmp_path / "watched.db")
    in_memory = WatchedStore()
    return lambda: in_memory


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def gateway(shop, store):
    return shop.open(**PLAIN, store=store)


def held(gateway, store):
    return gateway.run(store.everything())


def sessions(gateway):
    return gateway.api("GET", "/api/sessions")["sessions"]


@pytest.mark.parametrize("users", [("ann", "bob"), (None, None)])
@on_every_store
def test_the_same_words_after_a_turn_that_failed_do_not_get_its_steps(gateway, model, users):
    model.will(say("Hello."), call("echo", x=4711), fail(500), say("Nothing yet."))
    opening = {"previous_response_id": respond(gateway)["id"]}

    assert not post_response(gateway, "My balance", user=users[0], **opening).is_success
    respond(gateway, "My balance", user=users[1], **opening)

    assert model.last.texts[1:] == ["Hello.", "My balance"]


@on_every_store
def test_the_same_words_after_a_turn_that_waits_do_not_get_its_steps(shop, store, model):
    gateway = shop.open(**PLAIN, store=store, tools={"pay": {"approval": True}})
    model.will(say("Hello."), call("echo", x=4711), call("pay"), say("Nothing yet."), say("Paid."))
    opening = {"previous_response_id": respond(gateway)["id"]}
    waiting = start(gateway, "My balance", user="ann", **opening)
    [approval] = waiting_for(gateway, waiting)

    respond(gateway, "My balance", user="bob", **opening)
    assert model.last.texts[1:] == ["Hello.", "My balance"]

    gateway.approve(approval)
    assert ended(gateway, waiting).output_text == "Paid."
    assert model.last.texts[2:] == ["My balance", None, "4711", None, "paid 1"]


@on_every_store
def test_resent_items_find_their_own_branch_among_others_with_the_same_words(gateway, model):
    model.will(say("Hello."), call("echo", x=1), say("Done."), call("echo", x=2), say("Done."), say("Yes."))
    opening = respond(gateway, "Hi")
    mine, _ = (respond(gateway, "Book it", previous_response_id=opening["id"]) for _ in range(2))

    respond(gateway, [user("Hi"), *opening["output"], user("Book it"), mine["output"][-1], user("Which?")])

    assert model.last.texts == ["Hi", "Hello.", "Book it", None, "1", "Done.", "Which?"]


@on_every_store
def test_ten_runs_after_one_response_go_at_once(gateway, model):
    go_on = threading.Event()
    model.will(say("Hello."))
    opening = respond(gateway)["id"]
    model.always(lambda asked: say(f"Re {asked.texts[-1]}").but(until=go_on))

    with ThreadPoolExecutor(10) as pool:
        asked = [pool.submit(respond, gateway, f"Q{n}", previous_response_id=opening) for n in range(10)]
        try:
            eventually(lambda: len(model.requests) == 11, 20)
        finally:
            go_on.set()

    for number, each in enumerate(asked):
        respond(gateway, "And?", previous_response_id=each.result()["id"])
        assert model.last.texts[1:] == ["Hello.", f"Q{number}", f"Re Q{number}", "And?"]


@pytest.mark.parametrize("in_conversation", [False, True])
@on_every_store
def test_store_false_after_a_stored_response_stores_nothing(gateway, store, model, in_conversation):
    model.will(say("Hello."), say("A secret answer."))
    fields = {"conversation": gateway.openai.conversations.create().id} if in_conversation else {}
    first = respond(gateway, "Hi", **fields)

    respond(gateway, "A secret question", previous_response_id=first["id"], store=False)

    assert model.last.texts == ["Hi", "Hello.", "A secret question"]
    assert b"secret" not in held(gateway, store)


@pytest.mark.parametrize("is_stored", [True, False])
@on_every_store
def test_a_run_finishes_though_its_parent_is_deleted(shop, gateway, model, is_stored):
    model.will(say("Hello."), call("wait"), call("pay"), say("Paid."))
    first = respond(gateway)

    with ThreadPoolExecutor(1) as pool:
        follower = pool.submit(respond, gateway, "Pay", previous_response_id=first["id"], store=is_stored)
        assert shop.waiting.wait(60)
        gateway.openai.responses.delete(first["id"])
        shop.go_on.set()

    assert (follower.result().text, shop.paid, len(sessions(gateway))) == ("Paid.", [1], is_stored)


def test_a_response_that_failed_says_what_it_did_and_why(gateway, model):
    model.will(call("pay"), fail(500, "The model is away."))

    response_id = post_response(gateway, "Pay").headers["x-response-id"]

    response = gateway.openai.responses.retrieve(response_id)
    assert (response.status, [item.output for item in response.output]) == ("failed", ["paid 1"])
    assert "The model is away." in response.error.message
    assert post_response(gateway, previous_response_id=response_id).status_code == 400
    assert response.usage.total_tokens == 15


def test_a_background_response_that_failed_says_what_it_used(gateway, model):
    model.will(call("echo"), call("echo", x=1), fail(400))

    response = ended(gateway, start(gateway))

    assert (response.status, response.usage.total_tokens) == ("failed", 30)


@pytest.mark.parametrize("padding", ["x", "x" * 40_000], ids=["small", "large"])
def test_a_turn_that_failed_in_a_session_says_why_on_its_last_message(shop, model, padding):
    gateway = shop.open()
    model.will(call("echo", padding=padding), fail(500, "It is away."))

    gateway.post_chat("Go", model="agent", gateway={"session_id": "s"})
    gateway.stop()

    *_, last = shop.open().entries("s")
    assert (last["call"]["arguments"]["padding"], "It is away." in last["failure"]["message"]) == (padding, True)


@on_every_store
def test_a_background_request_that_an_sdk_retries_gets_the_first_response(shop, gateway, model):
    model.will(call("pay"), say("Paid."), say("Another."))
    first = start(gateway, "Pay", extra_headers={"x-stainless-retry-count": "0"})
    ended(gateway, first)

    retry = start(gateway, "Pay", extra_headers={"x-stainless-retry-count": "1"})
    another = start(gateway, "Pay", extra_headers={"x-stainless-retry-count": "0"})

    assert (retry.id, retry.output_text, shop.paid) == (first.id, "Paid.", [1])
    assert ended(gateway, another).output_text == "Another."


@on_every_store
def test_a_run_outlasts_its_sessions_ttl_in_the_queue(shop, store, model):
    gateway = shop.open(store=store, limits={"background_runs": 1})
    model.will(call("wait"), say("First."), say("Second."))
    start(gateway)
    assert shop.waiting.wait(60)
    gateway.create_session("s", ttl=0.3)
    queued = start(gateway, session="s")

    time.sleep(0.4)
    gateway.run(gateway.kit.sessions.cleanup_expired_sessions())
    assert gateway.openai.responses.retrieve(queued.id).status == "queued"
    shop.go_on.set()

    assert ended(gateway, queued).output_text == "Second."


@on_every_store
def test_a_background_response_that_expires_leaves_no_log(gateway, store, model):
    model.will(say("Hello."))
    session = gateway.run(gateway.kit.sessions.create_session("s", ttl=1))
    ended(gateway, start(gateway, session="s"))
    gateway.run(session.update(lambda _: {"ttl": 0}))

    eventually(lambda: b":log:" not in held(gateway, store))

    assert (b"job:" in held(gateway, store), len(gateway.entries("s"))) == (False, 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "redis"])
@pytest.mark.parametrize("asked", ["before", "meanwhile", "afterwards"])
def test_a_time_out_fires_though_the_clock_was_an_hour_fast(shop, store, model, monkeypatch, asked):
    gateway = shop.open(store=store, tools={"pay": {"approval": True}}, approvals={"timeout": 1})
    model.always(lambda request: call("pay") if request.texts[-1] == "Pay" else say("Done."))
    real_time = time.time
    responses = []

    def ask_if(moment):
        if asked == moment:
            responses.append(start(gateway, "Pay", session="s"))
            eventually(lambda: model.requests and not gateway.kit.gate)

    ask_if("before")
    with monkeypatch.context() as patched:
        patched.setattr(time, "time", lambda: real_time() + 3600)
        ended(gateway, start(gateway, "Another"))
        model.requests.clear()
        ask_if("meanwhile")
    ask_if("afterwards")

    assert (ended(gateway, responses[0]).output_text, shop.paid) == ("Done.", [])
    assert gateway.chat("Are you there?", model="agent", session="s").text == "Done."


@on_every_store
def test_a_poll_reads_only_what_is_new(shop, gateway, store, model):
    model.will(*(call("echo", x=number) for number in range(5)), call("wait"), say("Done."))
    response = start(gateway)
    eventually(lambda: len(gateway.openai.responses.retrieve(response.id).output) == 6)
    before = store.records_scanned

    polled = gateway.openai.responses.retrieve(response.id)

    assert (len(polled.output), store.records_scanned) == (6, before)
    shop.go_on.set()
    assert ended(gateway, response).output_text == "Done."


# What is stored grows in step with what is said


def test_many_references_to_one_large_item_are_refused(gateway, model):
    model.will(say("x" * 200_000))
    [item] = respond(gateway)["output"]

    answer = post_response(gateway, [{"type": "item_reference", "id": item["id"]}] * 1500)

    assert (answer.status_code, "limits.body_bytes" in answer.text) == (413, True)


@on_every_store
def test_a_resent_transcript_is_stored_once(gateway, store, model):
    model.always(say("Noted."))
    transcript = []
    for number in range(20):
        transcript.append(user(f"<question {number}>"))
        response = respond(gateway, transcript)
        transcript += response["output"]

    items = gateway.openai.responses.input_items.list(response["id"], order="asc", limit=100).data
    assert [item.content[0].text for item in items[::2]] == [f"<question {number}>" for number in range(20)]
    assert held(gateway, store).count(b"<question 0>") == 2  # as a message, and as the item that was sent


def test_identical_items_that_are_added_together_have_ids_of_their_own(gateway):
    conversation = gateway.openai.conversations.create().id

    added = gateway.openai.conversations.items.create(conversation, items=[user("Same")] * 20).data

    assert len({item.id for item in added}) == 20


@on_every_store
def test_deleting_the_oldest_items_copies_nothing(shop, gateway, store, new_store, model):
    items = gateway.openai.conversations.items
    conversation = gateway.openai.conversations.create(items=[user(f"<{number}>") for number in range(20)]).id
    for item in items.list(conversation, order="asc", limit=10).data:
        items.delete(item.id, conversation_id=conversation)
    model.will(say("Yes."))

    respond(shop.open(**PLAIN, store=new_store()), "Well?", conversation=conversation)

    assert model.last.texts == [*(f"<{number}>" for number in range(10, 20)), "Well?"]
    assert held(gateway, store).count(b"<19>") == 1


@pytest.mark.slow
@pytest.mark.parametrize("order", ["asc", "desc"])
def test_paging_goes_on_from_an_item_that_has_been_deleted(gateway, model, order):
    items = gateway.openai.conversations.items
    opening = [{"role": "system", "content": "Be curt."}, user("One")]
    conversation = gateway.openai.conversations.create(items=opening).id
    model.will(say("Two"))
    respond(gateway, "More", conversation=conversation)
    items.create(conversation, items=[user("Three")])
    expected = items.list(conversation, order=order).data

    paged = []
    for item in items.list(conversation, order=order, limit=1):
        paged.append(item)
        items.delete(item.id, conversation_id=conversation)

    assert (len(paged), paged, items.list(conversation).data) == (5, expected, [])
    with pytest.raises(openai.NotFoundError):
        items.list(conversation, after=f"msg_tw{'0' * 24}0")


@pytest.mark.slow
@pytest.mark.parametrize("order", ["asc", "desc"])
def test_each_item_of_a_page_can_be_deleted_once_though_a_reply_goes_as_a_whole(gateway, model, order):
    items = gateway.openai.conversations.items
    conversation = gateway.openai.conversations.create().id
    model.will(say("Let me look.") + call("echo"), say("Nothing."))
    respond(gateway, "Look", conversation=conversation)
    page = items.list(conversation, order=order).data

    for item in page:
        items.delete(item.id, conversation_id=conversation)

    assert (len(page), items.list(conversation).data) == (4, [])
    for item in page:
        with pytest.raises(openai.NotFoundError):
            items.delete(item.id, conversation_id=conversation)


def test_deleting_the_result_of_a_call_leaves_the_call_an_answer(gateway, model):
    asked = {"type": "function_call", "call_id": "c1", "name": "locate", "arguments": "{}"}
    told = {"type": "function_call_output", "call_id": "c1", "output": "Oslo"}
    conversation = gateway.openai.conversations.create(items=[user("Where?"), asked, told, user("Thanks")]).id
    _, result, *_ = gateway.openai.conversations.items.list(conversation).data
    model.will(say("Yes."))

    gateway.openai.conversations.items.delete(result.id, conversation_id=conversation)
    respond(gateway, "Well?", conversation=conversation)

    assert (model.last.roles[:3], "Oslo" in str(model.last)) == (["user", "assistant", "tool"], False)


@on_every_store
def test_deleting_a_response_costs_the_same_however_long_its_chain(gateway, store, model):
    model.always(say("Noted."))
    chain = [None]
    for _ in range(30):
        chain.append(respond(gateway, previous_response_id=chain[-1])["id"])
    before = store.records_scanned

    for response_id in chain[1:]:
        gateway.openai.responses.delete(response_id)

    assert (store.records_scanned - before <= 30, sessions(gateway)) == (True, [])


# A provider's responses


@pytest.fixture
def lenient(model):
    """It takes requests that it would store, as a real provider does."""
    model.checks_other_apis = False


def relayed(test):
    return pytest.mark.usefixtures("lenient")(pytest.mark.parametrize("api", ["responses"])(test))


def provider_says(text, response_id, item_id):
    message = {"type": "message", "id": item_id, "role": "assistant", "status": "completed"}
    message["content"] = [{"type": "output_text", "text": text, "annotations": []}]
    return whole({"id": response_id, "object": "response", "status": "completed", "output": [message]})


@relayed
@on_every_store
def test_a_provider_that_repeats_an_id_overwrites_nothing(gateway, model, streamed):
    model.always(say("Noted."))
    ann, bob = (respond(gateway, f"I am {name}", model="test-model", stream=streamed) for name in ("Ann", "Bob"))

    for response, name in ((ann, "Ann"), (bob, "Bob")):
        respond(gateway, "Who?", model="test-model", previous_response_id=response["id"])
        assert [f"I am {each}" in str(model.last) for each in ("Ann", "Bob")] == [name == "Ann", name == "Bob"]
        assert "previous_response_id" not in model.last
    reference = [{"type": "item_reference", "id": bob["output"][-1]["id"]}]
    assert post_response(gateway, reference, model="test-model").status_code == 404


@relayed
def test_a_transcript_that_is_resent_to_a_provider_is_stored_once(gateway, store, model):
    numbers = itertools.count()
    model.always(lambda _: provider_says("Noted.", f"resp_{next(numbers)}", f"msg_{next(numbers)}"))
    transcript = []
    for number in range(20):
        transcript.append(user(f"<question {number}>"))
        transcript += post_response(gateway, transcript, model="test-model").json()["output"]

    assert (held(gateway, store).count(b"<question 0>"), sessions(gateway)) == (1, [])


@relayed
@on_every_store
def test_a_deletion_that_the_provider_fails_can_be_tried_again(gateway, store, model):
    model.will(say("A secret."), fail(500), whole({"id": "resp_1", "deleted": True}))
    response = respond(gateway, model="test-model")

    with pytest.raises(openai.InternalServerError):
        gateway.openai.responses.delete(response["id"])
    gateway.openai.responses.delete(response["id"])

    assert (len(model.requests), b"secret" in held(gateway, store)) == (3, False)


@pytest.mark.parametrize("background", [False, True])
def test_following_an_earlier_response_leaves_its_conversation_as_it_was(shop, model, background):
    gateway = shop.open(**PLAIN)
    model.will(say("Hello."), say("Booked."), call("echo"), say("Aside."), say("Further."), say("On Friday."))
    conversation = gateway.openai.conversations.create().id
    opening = respond(gateway, "Hi", conversation=conversation)["id"]
    respond(gateway, "Book it", conversation=conversation)
    items = gateway.openai.conversations.items.list(conversation).data

    question = [{"role": "system", "content": "Be curt."}, user("Else")]
    aside = ended(
        gateway,
        gateway.openai.responses.create(
            model="agent", input=question, previous_response_id=opening, background=background
        ),
    )
    gateway.stop()
    gateway = shop.open(**PLAIN)
    respond(gateway, "More", previous_response_id=aside.id)

    first, greeting, instruction, question = model.last.texts[:4]
    assert [first, greeting, question, model.last.texts[-2]] == ["Hi", "Hello.", "Else", "Aside."]
    assert "Be curt." in instruction
    assert gateway.openai.conversations.items.list(conversation).data == items
    respond(gateway, "When?", conversation=conversation)
    assert model.last.texts == ["Hi", "Hello.", "Book it", "Booked.", "When?"]


@pytest.mark.parametrize("background", [False, True])
def test_side_effects_of_one_step_do_not_take_their_run_from_each_other(shop, model, background):
    async def effect() -> str:
        return "Done."

    names = ["mail", "book", "ship"]
    gateway = shop.open(*(tool(effect, name=name) for name in names))
    calls = call("mail") + call("book") + call("ship") + call("mail")
    model.always(lambda request: say("All done.") if tool_results(request) else calls)

    for number in range(10):
        headers = {"idempotency-key": str(number)}
        response = gateway.openai.responses.create(
            model="agent", input="Go", background=background, extra_headers=headers
        )

        assert ended(gateway, response).status == "completed"
        assert ["Done." in each for each in tool_results(model.last)] == [True] * 4
