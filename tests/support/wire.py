"""Asking in the Responses and Messages APIs over plain HTTP. Every reply is checked as the strictest client would."""

import json
import re

from tests.support.gateways import user
from tests.support.openai_schemas import validate

ANTHROPIC = {"anthropic-version": "2023-06-01"}


class Body(dict):
    """A reply, whole or put together from its `events`."""

    events = ()

    @property
    def parts(self):
        return self["output"] if "output" in self else self["content"]

    @property
    def kinds(self):
        return [each["type"] for each in self.parts]

    def of_kind(self, kind):
        return [each for each in self.parts if each["type"] == kind]

    @property
    def texts(self):
        in_messages = [part for item in self.of_kind("message") for part in item["content"]]
        return [each["text"] for each in in_messages + self.of_kind("text") if "text" in each]

    @property
    def text(self):
        return "".join(self.texts)


def own_function(name, **properties):
    """A tool of the client's, in Responses."""
    return {"type": "function", "name": name, "parameters": _schema(properties), "strict": False}


def own_tool(name, **properties):
    """The same in Messages."""
    return {"name": name, "input_schema": _schema(properties)}


def _schema(properties):
    return {"type": "object", "properties": {name: {"type": kind} for name, kind in properties.items()}}


def output_of(call, text):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": text}


def post_response(client, given="Hi", *, headers=None, **fields):
    """The HTTP response, whatever its status."""
    return client.http.post("/v1/responses", json={"model": "agent", "input": given} | fields, headers=headers)


def post_message(client, given="Hi", *, headers=None, **fields):
    body = {"model": "agent", "max_tokens": 1000, "messages": [user(given)] if isinstance(given, str) else given}
    return client.http.post("/v1/messages", json=body | fields, headers=ANTHROPIC | (headers or {}))


def respond(client, given="Hi", **fields):
    answer = post_response(client, given, **fields)
    assert answer.status_code == 200, answer.text
    events = events_of(answer) if fields.get("stream") else []
    body = Body(events[-1]["response"] if events else answer.json())
    body.events = events
    if body["id"].startswith("resp_tw"):  # otherwise it is the scripted provider's
        check_response(body, events)
    return body


def send_message(client, given="Hi", **fields):
    answer = post_message(client, given, **fields)
    assert answer.status_code == 200, answer.text
    events = events_of(answer) if fields.get("stream") else []
    body = Body(_message_of(events) if events else answer.json())
    body.events = events
    return body


def events_of(answer):
    assert answer.headers["content-type"].startswith("text/event-stream")
    events = []
    for block in filter(None, answer.text.split("\n\n")):
        name, data = re.fullmatch(r"\n?event: (.+)\ndata: (.+)", block).groups()
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    return events


def check_response(response, events):
    validate(dict(response), "Response")
    assert len({item["id"] for item in response["output"]}) == len(response["output"])
    if not events:
        return
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{response['status']}")
    opened, written, finished = [], {}, {}
    for event in events:
        validate(event, "ResponseStreamEvent")
        index = event.get("output_index")
        assert index not in finished, f"{event['type']} follows its item's end"
        if event["type"] == "response.output_item.added":
            assert index == len(opened)
            opened.append(event["item"]["id"])
        elif event["type"] == "response.output_item.done":
            finished[index] = event["item"]
        elif index is not None:
            assert event["item_id"] == opened[index]
            written[index] = written.get(index, "") + event.get("delta", "")
    assert [finished[index] for index in range(len(opened))] == response["output"]
    assert [written.get(index, "") for index in range(len(opened))] == list(map(_written_in, response["output"]))


def _written_in(item):
    if item["type"] == "tool_search_call":  # its arguments have no deltas
        return ""
    parts = item.get("content") or item.get("summary") or ()
    return item.get("arguments") or item.get("input") or "".join(p.get("text", p.get("refusal")) for p in parts)


def _message_of(events):
    first, *middle, ending, last = (each for each in events if each["type"] != "ping")
    assert (first["type"], ending["type"], last["type"]) == ("message_start", "message_delta", "message_stop")
    blocks, arguments, is_open = [], "", False
    for event in middle:
        if event["type"] == "content_block_start":
            assert not is_open
            blocks.append(dict(event["content_block"]))
            arguments, is_open = "", True
        assert (is_open, event["index"]) == (True, len(blocks) - 1)
        delta = event.get("delta", {})
        arguments += delta.get("partial_json", "")
        for name in delta.keys() & {"text", "thinking", "signature"}:
            blocks[-1][name] += delta[name]
        if event["type"] == "content_block_stop":
            blocks[-1] |= {"input": json.loads(arguments)} if arguments else {}
            is_open = False
    assert not is_open
    more = {"content": blocks, "usage": first["message"]["usage"] | ending["usage"], "gateway": ending.get("gateway")}
    return first["message"] | ending["delta"] | more
