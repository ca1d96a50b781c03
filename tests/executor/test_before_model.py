import json
import re

import pytest

from gateway import Plugin, ToolError, tool
from tests.support.apis import in_every_api
from tests.support.gateways import assistant, user
from tests.support.model import call, say, whole

ADDRESS = "ann@example.com"
EPHEMERAL = {"type": "ephemeral"}


class Mask(Plugin):
    """As one would write it for Chat alone."""

    def __init__(self):
        self.seen = []

    async def before_model(self, request):
        self.seen.append(request)
        for message in request.messages:
            if isinstance(message["content"], str):
                message["content"] = masked(message["content"])
            else:
                for part in message["content"] or ():
                    if part["type"] == "text":
                        part["text"] = masked(part["text"])
            for each in message.get("tool_calls", ()):
                each["function"]["arguments"] = masked(each["function"]["arguments"])


def masked(text):
    return re.sub(r"\w+@\w+\.com", "[address]", text)


def text(kind="text", **more):
    return {"type": kind, "text": f"Write to {ADDRESS}", **more}


ARGUMENTS = json.dumps({"to": ADDRESS})
RELAYED = {
    "chat": {"messages": [user(ADDRESS), assistant("Yes?"), {"role": "user", "content": [text(), text()]}], "odd": 1},
    "messages": {
        "max_tokens": 10,
        "system": [text(cache_control=EPHEMERAL)],
        "messages": [
            user(ADDRESS),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "sealed"},
                    {"type": "tool_use", "id": "a", "name": "mail", "input": {"to": ADDRESS}},
                    text(),
                    {"type": "tool_use", "id": "b", "name": "mail", "input": {}, "cache_control": EPHEMERAL},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [text()], "is_error": True},
                    {"type": "tool_result", "tool_use_id": "b", "content": ADDRESS},
                    text(),
                ],
            },
        ],
    },
    "responses": {
        "instructions": ADDRESS,
        "tools": [{"type": "image_generation"}],
        "input": [
            {"role": "user", "content": [text("input_text"), {"type": "input_image", "file_id": "file_1"}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "sealed"},
            {"type": "message", "role": "assistant", "phase": "commentary", "content": [text("output_text")]},
            {"type": "function_call", "call_id": "a", "name": "mail", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "a", "output": ADDRESS},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": ADDRESS},
            {"type": "custom_tool_call_output", "call_id": "b", "output": [text("input_text")]},
        ],
    },
}
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


@in_every_api
def test_a_relay_is_masked_and_loses_nothing_else(serve, model, api):
    gateway = serve(Mask())
    model.checks_other_apis = False
    model.will(whole({"id": "1"}))
    body = {"model": "test-model", **RELAYED[api]}

    gateway.api("POST", PATHS[api], body)

    assert model.last.native == json.loads(masked(json.dumps(body)))


@pytest.mark.slow
@in_every_api
def test_every_step_is_masked_and_the_tape_keeps_the_original(serve, model):
    @tool
    def owner() -> str:
        return "bob@example.com"

    mask = Mask()
    gateway = serve(mask, owner)
    model.will(call("owner"), say("Found."))

    gateway.chat(f"I am {ADDRESS}", mode="auto", session="s1", user="ann")

    assert [b"example.com" in each.raw for each in model.requests] == [False, False]
    assert model.last.texts[-1] == "[address]"
    stored = json.dumps(gateway.entries("s1"))
    assert (ADDRESS in stored, "bob@example.com" in stored, "[address]" in stored) == (True, True, False)
    assert {(each.model, each.user, each.session_id) for each in mask.seen} == {("test-model", "ann", "s1")}


@pytest.mark.slow
def test_summaries_and_the_gateways_own_questions_are_masked(serve, model):
    gateway = serve(Mask(), upstream={"context_tokens": 2000})
    model.always(say("Noted."))
    long_ago = [each for _ in range(20) for each in (user(f"{ADDRESS} " + "word " * 100), assistant("Noted."))]

    gateway.chat([*long_ago, user("And?")], mode="auto", allow=[])
    gateway.run(gateway.kit.models.complete([user(ADDRESS)]))  # as a query's rewrite is asked for

    assert any(each.texts[0].startswith("Summarize") for each in model.requests)
    assert all(b"[address]" in each.raw and b"example.com" not in each.raw for each in model.requests)


@pytest.mark.parametrize("api", ["messages"])
def test_the_providers_count_of_tokens_is_masked(serve, model):
    model.checks_other_apis = False
    model.will(whole({"input_tokens": 3}))

    serve(Mask()).api("POST", "/v1/messages/count_tokens", {"model": "test-model", "messages": [user(ADDRESS)]})

    assert model.last.native["messages"] == [user("[address]")]


@pytest.mark.slow
@in_every_api
def test_a_hook_can_replace_the_messages_with_plain_ones(serve, model):
    class Rebuild(Plugin):
        def before_model(self, request):
            plain = [{"role": each["role"], "content": each["content"]} for each in request.messages]
            request.messages = [{"role": "system", "content": "Be brief."}, *plain]

    model.will(say("Hello."))

    assert serve(Rebuild()).chat("Hi").text == "Hello."
    assert (model.last.roles, model.last.texts) == (["system", "user"], ["Be brief.", "Hi"])


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (ToolError("No cards, please."), "No cards, please."),
        (ValueError(ADDRESS), "The plugin Refuse refused the request: ValueError"),
        (False, "The plugin Refuse refused the request."),
        (["Hi"], "A plugin's before_model left messages that are not in Chat's shape, so the model was not asked."),
    ],
)
def test_a_hook_that_refuses_or_fails_keeps_the_request_from_the_model(serve, model, outcome, message):
    class Refuse(Plugin):
        async def before_model(self, request):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

    gateway = serve(Refuse())

    for fields in ({}, {"stream": True}, {"gateway": {"mode": "auto"}}):
        response = gateway.post_chat(**fields)
        assert (response.status_code, response.json()["error"]["message"]) == (403, message)
    assert model.requests == []


@pytest.mark.parametrize("api", ["messages"])
def test_a_transcript_that_no_hook_can_read_is_not_sent(serve, model):
    body = {"model": "test-model", "max_tokens": 1, "messages": [{"role": "user", "content": [ADDRESS]}]}

    assert serve(Mask()).http.post("/v1/messages", json=body).status_code == 400
    assert model.requests == []
