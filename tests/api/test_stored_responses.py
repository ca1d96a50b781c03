"""What the Responses API remembers: chains, references, conversations, and a stateless client's hidden steps."""

import openai
import pytest

from tests.support.gateways import assistant, user
from tests.support.model import call, say
from tests.support.openai_schemas import validate
from tests.support.wire import output_of, own_function, post_response, respond

KEYS = [{"name": "web", "key": "web-secret-for-tests"}, {"name": "other", "key": "other-secret-for-tests"}]


@pytest.fixture
def gateway(shop):
    return shop.open(keys=KEYS, agents={"agent": {"system_prompt": ""}})


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


def listed(gateway, path, schema, **query):
    page = gateway.api("GET", f"/v1/{path}", params=query)
    validate(page, schema)
    return page


def words_in(items):
    return [item["content"][0]["text"] if item["type"] == "message" else item["type"] for item in items]


def test_a_chain_has_the_hidden_steps_outlasts_a_restart_and_may_branch(shop, gateway, model, streamed):
    model.will(call("pay"), say("Paid."), say("Left."), say("Right."), say("Further left."))
    first = respond(gateway, "Pay", instructions="Only now.", stream=streamed)
    gateway.stop()
    gateway = shop.open(keys=KEYS, agents={"agent": {"system_prompt": ""}})

    left, _ = (respond(gateway, way, previous_response_id=first["id"], stream=streamed) for way in ("L", "R"))
    respond(gateway, "LL", previous_response_id=left["id"])

    assert model.requests[3].texts == ["Pay", None, "paid 1", "Paid.", "R"]
    assert model.last.texts == ["Pay", None, "paid 1", "Paid.", "L", "Left.", "LL"]
    assert (left["previous_response_id"], shop.paid) == (first["id"], [1])


def test_a_chain_goes_on_and_is_deleted_on_any_replica(shop, model, redis_url):
    one, two = (shop.open(redis_url=redis_url) for _ in range(2))
    model.will(call("pay"), say("Paid."), say("Yes."))

    first = respond(one, "Pay")
    second = respond(two, "Sure?", previous_response_id=first["id"])

    assert model.last.texts[1:] == ["Pay", None, "paid 1", "Paid.", "Sure?"]
    assert one.api("GET", f"/v1/responses/{second['id']}") == second
    for each in (first, second):
        one.openai.responses.delete(each["id"])
    assert two.api("GET", "/api/sessions")["sessions"] == []


def test_a_system_message_stays_in_its_own_branch(gateway, model):
    model.always(say("Yes."))
    first = respond(gateway, [{"role": "system", "content": "Be brief."}, user("A")])

    respond(gateway, [{"role": "developer", "content": "Rhyme."}, user("B")], previous_response_id=first["id"])
    respond(gateway, "C", previous_response_id=first["id"])

    assert [each.texts for each in model.requests[1:]] == [
        ["Be brief.", "A", "Yes.", "<system-reminder>\nRhyme.\n</system-reminder>", "B"],
        ["Be brief.", "A", "Yes.", "C"],
    ]


def test_a_response_is_read_listed_and_deleted(gateway, model, streamed):
    model.always(say("Yes."))
    first = respond(gateway, [user("A"), assistant("B"), user("C")], stream=streamed)
    second, path = respond(gateway, "D", previous_response_id=first["id"]), f"responses/{first['id']}"

    newest = listed(gateway, f"{path}/input_items", "ResponseItemList", limit=2)
    rest = listed(gateway, f"{path}/input_items", "ResponseItemList", after=newest["last_id"])
    assert gateway.api("GET", f"/v1/{path}") == first
    assert [(words_in(each["data"]), each["has_more"]) for each in (newest, rest)] == [
        (["C", "B"], True),
        (["A"], False),
    ]

    gateway.openai.responses.delete(first["id"])
    gone = post_response(gateway, previous_response_id=first["id"])
    third = respond(gateway, previous_response_id=second["id"])
    assert (gone.status_code, gone.json()["error"]["code"]) == (404, "previous_response_not_found")
    assert gateway.http.get(f"/v1/{path}").status_code == 404

    for each in (second, third):
        gateway.openai.responses.delete(each["id"])
    assert gateway.api("GET", "/api/sessions")["sessions"] == []


def test_with_store_false_nothing_can_be_read(gateway, model):
    model.will(say("Yes."))

    response = respond(gateway, store=False)

    assert gateway.http.get(f"/v1/responses/{response['id']}").status_code == 404
    assert gateway.api("GET", "/api/sessions")["sessions"] == []


def as_codex(items):
    """It forgets an `mcp_call` and all ids."""
    return [{name: item[name] for name in item.keys() - {"id"}} for item in items if item["type"] != "mcp_call"]


RESENDING = {
    "whole": (False, list),
    "no mcp_call": (False, lambda items: [item for item in items if item["type"] == "message"]),
    "only the reasoning tells": (False, as_codex),
    "no output": (False, lambda items: [item | ({"output": None} if "output" in item else {}) for item in items]),
    "whole, stored": (True, list),
    "references": (True, lambda items: list(map(reference, items))),
}


@pytest.mark.parametrize(("store", "resend"), RESENDING.values(), ids=RESENDING)
def test_a_client_that_resends_its_items_regains_the_hidden_steps(gateway, shop, model, store, resend):
    model.will(say("One moment.") + call("pay"), say("Paid."), say("It was 1."))
    fields = {"store": store, "include": ["reasoning.encrypted_content"]}

    first = respond(gateway, "Pay", **fields)
    respond(gateway, [user("Pay"), *resend(first["output"]), user("How much?")], **fields)

    assert (model.last.texts, shop.paid) == (["Pay", "One moment.", "paid 1", "Paid.", "How much?"], [1])
    assert len(gateway.api("GET", "/api/sessions")["sessions"]) == store


def test_steps_that_are_not_the_callers_are_rebuilt_only_from_what_it_sends(gateway, shop, model):
    model.will(call("pay"), say("Paid."), say("Yes."), say("Yes."))
    ran, said = respond(gateway, "Pay", store=False)["output"]
    other = gateway.using("other-secret-for-tests")

    respond(other, [user("Pay"), ran | {"output": "my copy"}, said, user("Well?")], store=False)
    respond(other, [user("Pay"), said, user("Well?")], store=False)

    assert model.requests[2].texts == ["Pay", None, "my copy", "Paid.", "Well?"]
    assert (model.last.texts, shop.paid) == (["Pay", "Paid.", "Well?"], [1])


def test_a_conversation_is_a_session_that_gains_each_response(gateway, model, streamed):
    model.will(call("echo", x=7), say("It is 7."), say("Still 7."))
    conversations = gateway.openai.conversations
    made = conversations.create(items=[user("I am Ada.")], metadata={"topic": "sums"})

    first = respond(gateway, "Go", conversation=made.id, stream=streamed)
    conversations.items.create(made.id, items=[user("Also this.")])
    gateway.chat("Again?", model="agent", session=made.id)

    items = listed(gateway, f"conversations/{made.id}/items", "ConversationItemList", order="asc")["data"]
    assert model.last.texts == ["I am Ada.", "Go", None, "7", "It is 7.", "Also this.", "Again?"]
    assert words_in(items) == ["I am Ada.", "Go", "mcp_call", "It is 7.", "Also this.", "Again?", "Still 7."]
    assert (items[2:4], first["conversation"]) == (first["output"], {"id": made.id})
    assert [each.id for each in conversations.items.list(made.id, limit=2)] == [each["id"] for each in items[::-1]]
    assert gateway.api("GET", f"/v1/conversations/{made.id}/items/{items[1]['id']}") == items[1]
    validate(gateway.api("GET", f"/v1/conversations/{made.id}"), "ConversationResource")


def test_a_mixed_turn_in_a_conversation(gateway, shop, model):
    model.will(call("pay") + call("locate"), say("Done."))
    fields = {"conversation": gateway.openai.conversations.create().id, "tools": [own_function("locate")]}

    asked = respond(gateway, "Go", **fields)
    respond(gateway, [output_of(asked["output"][-1], "Oslo")], **fields)

    items = listed(gateway, f"conversations/{fields['conversation']}/items", "ConversationItemList")["data"]
    assert (model.last.texts, shop.paid) == (["Go", None, "paid 1", "Oslo"], [1])
    assert (items[1]["type"], items[1]["call_id"]) == ("function_call_output", items[2]["call_id"])


def test_a_conversation_is_changed_and_deleted(gateway, model):
    model.will(call("echo"), say("One."), say("Two."))
    conversations = gateway.openai.conversations
    made = conversations.create(items=[user("Secret."), user("Public.")], metadata={"a": "1"})
    first = respond(gateway, "Go", conversation=made.id)
    secret, *_ = conversations.items.list(made.id, order="asc")

    conversations.items.delete(secret.id, conversation_id=made.id)
    conversations.items.delete(first["output"][-1]["id"], conversation_id=made.id)
    respond(gateway, "Again", conversation={"id": made.id})

    assert model.last.texts == ["Public.", "Go", "Again"]
    assert (made.metadata, conversations.update(made.id, metadata={"b": "2"}).metadata) == ({"a": "1"}, {"b": "2"})
    assert conversations.delete(made.id).deleted
    with pytest.raises(openai.NotFoundError):
        gateway.openai.responses.retrieve(first["id"])
    assert post_response(gateway, conversation=made.id).status_code == 404


@pytest.mark.slow
def test_calls_whose_results_were_deleted_still_have_one_each_after_a_restart(serve, model):
    first = serve()
    calls = [{"type": "function_call", "call_id": name, "name": "locate", "arguments": "{}"} for name in "ab"]
    results = [output_of(each, "Oslo") for each in calls]
    conversations = first.openai.conversations
    made = conversations.create(items=[user("Where?"), *calls, *results, assistant("There.")])
    for item in conversations.items.list(made.id):
        if item.type == "function_call_output":
            conversations.items.delete(item.id, conversation_id=made.id)
    first.stop()
    model.will(say("Gone."))

    respond(serve(), "Again", conversation=made.id)

    assert model.last.roles.count("tool") == 2
    assert "Oslo" not in model.last.texts


def test_a_conversation_with_a_bad_item_is_not_made(gateway):
    answer = gateway.http.post("/v1/conversations", json={"items": [{"role": "robot", "content": "Hi"}]})

    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "items[0].role")
    assert gateway.api("GET", "/api/sessions")["sessions"] == []


@pytest.mark.parametrize("stranger", ["another key", "a token of the same key"])
def test_anyone_else_gets_404(gateway, model, stranger):
    model.will(say("Private."))
    conversation = gateway.openai.conversations.create().id
    response = respond(gateway, conversation=conversation)
    [item], ours, theirs = response["output"], f"responses/{response['id']}", f"conversations/{conversation}"
    other = gateway.using(
        "other-secret-for-tests" if stranger == "another key" else gateway.create_session("s1")["token"]
    )

    requests = [("GET", ours), ("DELETE", ours), ("GET", f"{ours}/input_items"), ("POST", f"{ours}/cancel")]
    requests += [(method, theirs) for method in ("GET", "POST", "DELETE")]
    requests += [(method, f"{theirs}/items") for method in ("GET", "POST")]
    requests += [(method, f"{theirs}/items/{item['id']}") for method in ("GET", "DELETE")]
    answers = [other.http.request(method, f"/v1/{path}", json={}) for method, path in requests]
    for fields in (
        {"previous_response_id": response["id"]},
        {"conversation": conversation},
        {"input": [reference(item)]},
    ):
        body = {"model": "agent", "input": "Hi"} | fields
        answers += [other.http.post(f"/v1/{path}", json=body) for path in ("responses", "responses/input_tokens")]

    assert [each.status_code for each in answers] == [404] * len(answers)
    assert gateway.api("GET", f"/v1/{ours}") == response


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_chain_of_a_thousand_is_stored_once(shop, model, tmp_path):
    gateway = shop.open(upstream={"apis": ["chat"], "context_tokens": 1000})
    model.always(say("Noted."))
    previous = None

    for number in range(1000):
        fields = {"model": "test-model", "previous_response_id": previous, "truncation": "auto"}
        previous = post_response(gateway, f"Link <{number}>", **fields).json()["id"]

    [session] = gateway.api("GET", "/api/sessions")["sessions"]
    gateway.stop()
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("sessions.db*"))
    assert (session["last_entry"], model.last.texts[-3:]) == (2000, ["Link <998>", "Noted.", "Link <999>"])
    assert 0 < len(stored) < 1000 * 4000
