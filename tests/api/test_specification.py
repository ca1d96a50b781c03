import re
import subprocess
import sys
from typing import get_args

import jsonschema_rs
import msgspec
import pytest
import schemathesis

from gateway import events, tool
from gateway.core.options import OPTION_HEADERS, GatewayOptions
from gateway.specification.details import DETAILS
from gateway.specification.document import as_json, describe
from tests.support import needs
from tests.support.gateways import function, payloads
from tests.support.model import call, fail, say

KEYS = [{"name": "web", "key": "web-secret-for-tests"}]


def operations():
    return [(method, path, each) for path, item in describe()["paths"].items() for method, each in item.items()]


def validator(name):
    return jsonschema_rs.validator_for({"$ref": f"#/components/schemas/{name}", "components": describe()["components"]})


def test_the_file_has_not_drifted_from_the_code():
    committed = (needs.ROOT / "openapi" / "openapi.json").read_bytes()

    assert msgspec.json.decode(committed) == describe(), "Regenerate it: python -m gateway.specification"
    assert committed == as_json(describe()), "Regenerate it: python -m gateway.specification"


@pytest.mark.slow
def test_it_is_valid_openapi():
    schemathesis.openapi.from_dict(describe()).validate()

    assert not [name for name in describe()["components"]["schemas"] if "." in name], "Two types have one name."


def test_it_is_served_without_a_key(serve):
    assert serve(keys=KEYS).using(None).api("GET", "/openapi.json") == describe()


def test_every_route_is_described_and_has_a_real_schema():
    for _, _, operation in operations():
        name = operation["operationId"]
        assert operation["description"], f"Give {name} a docstring."
        assert len(operation["tags"]) == 1, f"Give the router of {name} a tag."
        for body in operation["responses"]["200"]["content"].values():
            assert body["schema"], f"Say in gateway/specification/details.py what {name} answers."
    names = [operation["operationId"] for _, _, operation in operations()]
    assert len(set(names)) == len(names)
    assert set(DETAILS) <= set(names)


def fields_in(node, where=""):
    """Each property and parameter, at any depth, with its place in the document."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        if "in" in node and "name" in node:
            yield f"{where} {node['name']}", node
        for name, field in node.get("properties", {}).items():
            yield f"{where}.{name}", field
        for name, child in node.items():
            yield from fields_in(child, f"{where}/{name}")


def test_every_property_and_parameter_has_a_description():
    fields = dict(fields_in(describe()))

    assert "/components/schemas/SessionSpec.ttl" in fields
    assert [where for where, field in fields.items() if not field.get("description")] == [], (
        "Put a docstring under each field. A parameter's description goes in gateway/specification/details.py."
    )


@pytest.mark.parametrize(
    ("names", "unit"), [(r".*_ms", "millisecond"), (r"ttl|.*_seconds", "second"), (r"(.*_)?usd(_.*)?", "dollar")]
)
def test_a_time_or_a_sum_of_money_says_its_unit(names, unit):
    found = {where: field for where, field in fields_in(describe()) if re.fullmatch(rf".*[. ]({names})", where)}

    assert found
    assert [where for where, field in found.items() if unit not in field["description"].lower()] == []


def test_it_says_truly_which_routes_need_a_key_and_which_an_admin(serve):
    gateway = serve(keys=KEYS)
    for method, path, operation in operations():
        url = re.sub(r"{\w+}", "x", path)
        assert (gateway.using(None).http.request(method, url).status_code == 401) == bool(operation["security"]), path
        query = {
            each["name"]: "x" for each in operation["parameters"] if each.get("in") == "query" and each["required"]
        }
        refusal = gateway.http.request(method, url, params=query).text
        assert ("needs an admin key" in refusal) == ("Needs an admin" in operation["description"]), path
        assert ("an auditor key" in refusal) == ("admin or auditor key" in operation["description"]), path


def test_it_has_every_header_that_the_gateway_object_reads():
    class Noting(dict):
        def get(self, name):
            self[name] = None

    GatewayOptions().fill_from(read := Noting({"x-tools": None}))

    assert set(read) == set(OPTION_HEADERS)
    assert set(read) <= {name.lower() for name in describe()["components"]["parameters"]}


def test_it_has_every_event_of_the_loop():
    mapping = describe()["components"]["schemas"]["EventChunk"]["properties"]["gateway"]["discriminator"]["mapping"]

    assert set(mapping) == {each.kind for each in get_args(events.Event)} - {"output", "finished"}


def test_a_fields_docstring_is_its_description():
    token = describe()["components"]["schemas"]["SessionView"]["properties"]["token"]

    assert token == {"type": "string", "description": "Shown only when it is made."}


@pytest.mark.parametrize(
    "change",
    [{"messages": []}, {"messages": ["Hi"]}, {"gateway": {"mode": "fast"}}, {"gateway": {"tool": []}}],
)
def test_the_chat_schema_refuses_what_the_gateway_refuses(gateway, change):
    request = {"model": "agent", "messages": [{"role": "user", "content": "Hi"}], "top_k": 3}

    assert validator("ChatCompletionRequest").is_valid(request)
    assert not validator("ChatCompletionRequest").is_valid(request | change)
    assert gateway.http.post("/v1/chat/completions", json=request | change).status_code == 400


def test_a_mixed_turn_with_an_approval_streams_as_specified(serve, model):
    gateway = serve(tools={"calculator": {"approval": True}})
    model.will(say("Let me see.") + call("calculator", expression="6*7") + call("locate"))
    fields = {"tools": [function("locate")], "stream_options": {"include_usage": True}, "gateway": {"events": True}}
    seen = []

    with gateway.open_stream(model="agent", **fields) as response:
        for chunk in payloads(response.iter_lines()):
            extra = chunk.get("gateway", {})
            validator("EventChunk" if "event" in extra else "ChatCompletionChunk").validate(chunk)
            seen.append(extra.get("event") or extra.get("stop_reason"))
            if "approval" in extra:
                gateway.approve(extra["approval"])

    assert list(filter(None, seen)) == ["tool_call", "approval_required", "tool_result", "client_tools"]


@pytest.mark.parametrize(
    ("path", "question", "schema"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "Report"),
        ("/v1/responses", {"input": "Hi"}, "TurnReport"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}, "TurnReport"),
    ],
)
def test_all_that_the_gateway_adds_to_a_reply_is_described(gateway, model, path, question, schema):
    model.will(call("file_write", path="a.md", content="Hi"), say("Done."))

    added = gateway.api("POST", path, {"model": "agent", **question})["gateway"]

    validator(schema).validate(added)
    assert added["files"]
    assert set(added) <= set(describe()["components"]["schemas"][schema]["properties"])


def test_a_failure_after_a_side_effect_is_as_specified(serve, model):
    @tool()
    def send() -> None:
        """Send it."""

    model.will(call("send"), fail(500))

    body = serve(send).post_chat(model="agent").json()

    validator("ErrorEnvelope").validate(body)
    assert body["gateway"]["tool_results"][0]["metadata"]["tool_name"] == "send"


@pytest.mark.slow
def test_start_up_imports_only_the_two_routes():
    code = (
        "import sys, gateway.assembly.asgi; print(*(name for name in sys.modules if 'gateway.specification.' in name))"
    )

    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    assert loaded.split() == ["gateway.specification.routes"]
