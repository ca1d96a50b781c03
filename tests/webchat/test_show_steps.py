"""An agent's `show_steps`, in each API."""

import json

import pytest

from gateway import tool
from tests.support.background import eventually
from tests.support.model import call, say

pytestmark = pytest.mark.slow

AGENTS = {"shop": {"show_steps": True}}
MESSAGES = [{"role": "user", "content": "Hi"}]
LINES = ["Find your order…", "Check stock…", "Check stock: failed."]


@tool(title="Find your order")
async def lookup(secret: str) -> str:
    """Look an order up."""
    return "A1"


@tool
async def check_stock() -> str:
    """Count what is left."""
    raise ValueError


def lines_in(texts):
    return [line for line in "".join(texts).splitlines() if line]


def reasoning_of(response):
    return [item["summary"][0]["text"] for item in response["output"] if item["type"] == "reasoning"]


def streamed(gateway, path, body):
    text = gateway.http.post(path, json=body | {"stream": True}).text
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def test_each_api_has_the_steps_as_reasoning_and_the_model_never_reads_them(serve, model):
    gateway = serve(lookup, check_stock, agents=AGENTS)
    chat = {"model": "shop", "messages": MESSAGES, "max_tokens": 99}
    responses = {"model": "shop", "input": "Hi"}
    for _ in range(7):
        model.will(call("lookup", secret="hush"), call("check_stock"), say("Done."))

    message = gateway.api("POST", "/v1/chat/completions", chat)["choices"][0]["message"]
    assert (lines_in(message["reasoning_content"]), message["content"]) == (LINES, "Done.")
    chunks = streamed(gateway, "/v1/chat/completions", chat)
    assert lines_in(each["choices"][0]["delta"].get("reasoning_content", "") for each in chunks) == LINES

    assert lines_in(reasoning_of(gateway.api("POST", "/v1/responses", responses))) == LINES
    events = streamed(gateway, "/v1/responses", responses)
    assert lines_in(each["delta"] for each in events if each["type"].endswith("summary_text.delta")) == LINES

    blocks = gateway.api("POST", "/v1/messages", chat)["content"]
    assert lines_in(block.get("thinking", "") for block in blocks) == LINES
    events = streamed(gateway, "/v1/messages", chat)
    assert lines_in(each.get("delta", {}).get("thinking", "") for each in events) == LINES

    assert "Find your order" not in str([request.raw for request in model.requests])
    assert (
        "reasoning_content"
        not in gateway.api("POST", "/v1/chat/completions", chat | {"model": "agent"})["choices"][0]["message"]
    )


def test_a_wait_has_a_line_which_stays_when_the_response_goes_on(serve, model):
    gateway = serve(lookup, agents=AGENTS, tools={"lookup": {"approval": True, "title": "Look"}})
    model.will(call("lookup", secret="hush"), say("Done."))

    response = gateway.api("POST", "/v1/responses", {"model": "shop", "input": "Hi", "background": True})
    gateway.approve(eventually(gateway.approvals)[0])
    path = f"/v1/responses/{response['id']}"
    eventually(lambda: gateway.api("GET", path)["status"] == "completed")

    assert lines_in(reasoning_of(gateway.api("GET", path))) == ["Look…", "Look: waiting for approval…"]
