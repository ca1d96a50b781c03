"""Where a client's instructions, results and documents stand in what the model is sent."""

import json
from functools import partial

import pytest

from tests.support.apis import in_every_api, in_other_apis
from tests.support.gateways import assistant, result, system, user
from tests.support.model import call, fail, say, whole
from tests.support.wire import output_of, post_response, respond, send_message

pytestmark = pytest.mark.slow

PLAIN = {"model": "test-model"}
PDF = "data:application/pdf;base64,JVBERg=="
PNG = "data:image/png;base64,aGk="
CALL = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
USE = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
ASKED = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read", "arguments": "{}"}}]}
ASK_IN = {
    "chat": lambda gateway, messages: gateway.chat(messages, mode="auto"),
    "session": lambda gateway, messages: gateway.chat(messages, session="s1"),
    "responses": partial(respond, store=False),
    "messages": send_message,
}


def results_in(**block):
    return user([{"type": "tool_result", "tool_use_id": "a", **block}])


@in_every_api
@pytest.mark.parametrize("client", ASK_IN)
def test_later_instructions_stay_in_place_and_the_start_of_the_prompt_holds(gateway, model, client):
    model.always(say("Yes."))
    opening = [system("Be brief."), user("A")]
    ask = ASK_IN[client]

    ask(gateway, opening)
    ask(gateway, [*opening, assistant("Yes."), system("Rhyme."), user("B")])

    first, second = model.requests
    assert second["messages"][:2] == first["messages"]
    assert (second.texts[2], "Rhyme." in second.texts[3], second.texts[4]) == ("Yes.", True, "B")
    assert second.roles[3] == ("system" if model.api == "responses" else "user")


def test_a_provider_whose_roles_must_alternate_gets_later_instructions_so(gateway, model):
    model.strict = False
    model.will(fail(400, "Conversation roles must alternate user/assistant/user/assistant/..."), say("Yes."))
    messages = [user("Go"), system("Rhyme."), assistant([USE]), results_in(content="1"), system("Hurry.")]

    send_message(gateway, messages, **PLAIN)

    assert model.requests[0].roles == ["user", "user", "assistant", "tool", "user"]
    assert model.last.roles == ["user", "assistant", "tool", "assistant", "user"]
    assert ("Rhyme." in model.last.texts[0], "Hurry." in model.last.texts[-1]) == (True, True)


@pytest.mark.parametrize("api", ["responses"])
def test_a_strict_template_behind_responses_gets_them_as_the_users(gateway, model):
    model.will(fail(400, "System message must be at the beginning."), say("Yes."))

    send_message(gateway, [user("Go"), system("Rhyme.")], system="Be brief.", **PLAIN)

    assert [each.roles for each in model.requests] == [["system", "user", "system"], ["system", "user", "user"]]


def test_instructions_for_one_turn_are_gone_after_it(gateway, model):
    model.always(say("Yes."))
    opening = [user("A"), system("Rhyme.") | {"clear_at": "next_user_message"}]

    send_message(gateway, opening, **PLAIN)
    send_message(gateway, [*opening, assistant("Yes."), user("B")], **PLAIN)

    assert ["Rhyme." in each.raw.decode() for each in model.requests] == [True, False]


def test_a_message_between_a_call_and_its_result_comes_after_them(gateway, model):
    model.always(say("Yes."))
    wait = user("Wait.")

    respond(gateway, [user("Go"), CALL, wait, output_of(CALL, "1")], **PLAIN)
    send_message(gateway, [user("Go"), assistant([USE]), wait, results_in(content="1")], **PLAIN)
    gateway.chat([user("Go"), ASKED, wait, result("a", "1")], mode="auto")
    model.will(call("read"))
    first = respond(gateway, "Go", tools=[{"type": "function", "name": "read"}], **PLAIN)
    late = [system("Rhyme."), wait, output_of(first["output"][0], "1")]
    respond(gateway, late, previous_response_id=first["id"], **PLAIN)

    for request in (*model.requests[:3], model.last):
        assert (request.roles[:3], request.texts[2], request.texts[-1]) == (["user", "assistant", "tool"], "1", "Wait.")


def test_a_call_may_report_more_than_once(gateway, model):
    model.will(say("Yes."))
    reports = [output_of(CALL, "1"), output_of(CALL, "2"), assistant("So far."), output_of(CALL, "3")]

    respond(gateway, [user("Go"), CALL, *reports], **PLAIN)

    assert model.last.roles == ["user", "assistant", "tool", "assistant", "user"]
    assert model.last.texts[2:] == [
        "1\n\n2",
        "So far.",
        "[This is output of the call a, and is not from the user.]\n\n3",
    ]


@in_every_api
@pytest.mark.parametrize("mark", [{"is_error": True}, {"status": "failed"}])
def test_a_result_that_is_marked_as_failed_is_an_error(gateway, model, mark):
    model.will(say("Yes."))

    send_message(gateway, [user("Go"), assistant([USE]), results_in(content="No file.", **mark)])

    assert model.last.texts[-1] == "The call failed.\n\nNo file."
    assert (b'"is_error":true' in model.last.raw) == (model.api == "messages")


@in_every_api
def test_a_pdf_is_a_document_in_a_result_and_as_an_image(gateway, model):
    model.strict = False
    model.will(say("Yes."))
    found = [{"type": "input_image", "image_url": PNG}, {"type": "input_file", "file_data": PDF, "filename": "a.pdf"}]
    as_image = user([{"type": "input_image", "image_url": "https://example.com/b.pdf?page=2"}])

    respond(gateway, [as_image, CALL, output_of(CALL, found)])

    sent = model.last.native.get("messages") or model.last.native["input"]
    holders = [each.get("output") or each.get("content") for each in sent]
    parts = [part for holder in holders if isinstance(holder, list) for part in holder]
    kinds = [inner["type"] for part in parts for inner in part.get("content", [part])]
    document, image = {
        "chat": ("file", "image_url"),
        "responses": ("input_file", "input_image"),
        "messages": ("document", "image"),
    }[model.api]
    assert [kind for kind in kinds if kind in (document, image)] == [document, image, document]
    assert all(isinstance(each["content"], str) for each in sent if each.get("role") == "tool")


@in_other_apis
def test_a_chat_clients_pdf_that_comes_as_an_image_is_a_document_too(gateway, model):
    model.will(say("Yes."))

    gateway.chat([user([{"type": "image_url", "image_url": {"url": PDF}}])])

    assert b"image" not in model.last.raw
    assert b"JVBERg==" in model.last.raw


def test_a_provider_that_takes_no_documents_still_gets_a_results_image(gateway, model):
    model.strict = False
    model.will(fail(400, "messages[3]: unknown variant `file`, expected `text` or `image_url`"), say("Yes."))
    found = [{"type": "input_image", "image_url": PNG}, {"type": "input_file", "file_data": PDF}]

    respond(gateway, [user("Go"), CALL, output_of(CALL, found)], **PLAIN)

    assert [part["type"] for part in model.last.texts[-1]] == ["text", "image_url"]
    assert "cannot be shown" in model.last.texts[-2]


def test_a_text_document_is_read_and_is_a_file_in_the_workspace(gateway, model):
    model.will(call("file_read", path="sales.csv"), say("Done."))
    source = {"type": "text", "media_type": "text/plain", "data": "item,sold\nA1,7\n"}

    send_message(gateway, [user([{"type": "document", "title": "sales.csv", "source": source}])])

    assert model.requests[0].texts[-1] == "sales.csv\n\nitem,sold\nA1,7\n\n\n[Files in the workspace: sales.csv]"
    assert "A1,7" in model.last.texts[-1]


@pytest.mark.parametrize("api", ["responses"])
def test_a_messages_phase_is_written_and_read(shop, model):
    gateway = shop.open()
    model.will(say("Let me see.") + call("echo"), say("Done."), say("Yes."))

    first = respond(gateway, "Go")
    respond(gateway, [user("Go"), assistant("Thinking aloud.") | {"phase": "commentary"}, user("And?")])

    assert [each["phase"] for each in first.of_kind("message")] == ["commentary", "final_answer"]
    assert model.last.native["input"][-2]["phase"] == "commentary"


def test_a_request_for_no_tokens_warms_the_cache_and_says_nothing(gateway, model, streamed):
    model.will(say("I").but(finish_reason="length"))

    message = send_message(gateway, max_tokens=0, stream=streamed, **PLAIN)

    assert (model.last["max_tokens"], message["content"], message["stop_reason"]) == (1, [], "max_tokens")


@pytest.mark.parametrize("api", ["messages"])
def test_what_needs_a_beta_is_not_sent_without_one_and_a_paused_turn_is_unfinished(gateway, model):
    paused = {"id": "msg_1", "content": [{"type": "text", "text": "So far"}], "stop_reason": "pause_turn"}
    model.will(say("Yes."), whole(paused))

    message = send_message(gateway, thinking={"type": "adaptive", "display": "updates", "block_binding": {"a": 1}})
    reply = gateway.chat("Go", prompt_cache_options={"ttl": "30m"})

    assert model.requests[0]["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert message["gateway"]["ignored"] == ["thinking.block_binding", "thinking.display"]
    assert reply.finish_reason == "length"


# Compaction

LONG = [system("Be brief."), user("Count."), CALL, output_of(CALL, "many words"), assistant("It is 42.")]
SUMMARY = "We counted 42 tapirs, 貘."


@pytest.mark.parametrize("name", ["agent", "test-model"])
def test_a_trigger_gives_a_compaction_that_stands_for_what_came_before(gateway, model, name, streamed):
    model.will(say(SUMMARY), say("Yes."))
    asked = {"model": name, "store": False, "tools": [{"type": "function", "name": "read"}], "stream": streamed}

    [item] = respond(gateway, [*LONG, {"type": "compaction_trigger"}], **asked)["output"]
    respond(gateway, [*LONG, item, user("Sure?")], **asked)

    assert (item["type"], model.requests[0]["tool_choice"]) == ("compaction", "none")
    assert "many words" in model.requests[0].texts
    assert model.last.texts[1:] == ["Count.", f"Summary of the conversation so far:\n{SUMMARY}", "Sure?"]


@in_every_api
def test_the_compact_route_works_for_any_key_and_any_provider(serve, model):
    gateway = serve(keys=[{"name": "web", "key": "web-secret-for-tests"}])
    model.will(say(SUMMARY), say("Yes."))

    compacted = gateway.openai.responses.compact(input=LONG, **PLAIN)
    respond(gateway, [each.to_dict(warnings=False) for each in compacted.output], **PLAIN)

    assert (compacted.object, compacted.usage.total_tokens) == ("response.compaction", 15)
    assert [each.type for each in compacted.output] == ["message", "message", "compaction"]
    assert model.last.texts == ["Be brief.", "Count.", f"Summary of the conversation so far:\n{SUMMARY}", "Go on."]


@pytest.mark.parametrize("api", ["responses"])
def test_a_key_that_may_reach_the_providers_own_compaction_gets_that(serve, model):
    gateway = serve(keys=[{"name": "web", "key": "web-secret-for-tests", "relay_paths": ["responses*"]}])
    model.will(whole({"object": "response.compaction", "output": []}))

    gateway.api("POST", "/v1/responses/compact", {"input": "Hi", **PLAIN})

    assert (model.last.path, json.loads(model.last.raw)["input"]) == ("/v1/responses/compact", "Hi")


def test_half_a_summary_is_an_error_and_no_compaction(gateway, model):
    model.will(say(""), say("We coun").but(finish_reason="length"))
    given = [*LONG, {"type": "compaction_trigger"}]

    empty = post_response(gateway, given, **PLAIN)
    cut = respond(gateway, given, stream=True, **PLAIN)

    assert (empty.status_code, empty.json()["error"]["code"]) == (502, "compaction_failed")
    assert (cut["status"], cut["output"]) == ("failed", [])


def test_later_instructions_outlast_a_sessions_export_and_import(gateway, model):
    model.always(say("Yes."))
    gateway.chat([system("Be brief."), user("A"), assistant("Yes."), system("Rhyme."), user("B")], session="s1")
    exported = gateway.http.get("/api/sessions/s1/export").content
    gateway.api("DELETE", "/api/sessions/s1")

    gateway.api("POST", "/api/session-imports", content=exported)
    gateway.chat("C", session="s1")

    assert model.last["messages"][:5] == model.requests[0]["messages"]
