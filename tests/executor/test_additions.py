"""A session's token sees only the arguments that the model gave, whatever a hook adds."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import Plugin, Tool, ToolResult
from tests.support.background import eventually
from tests.support.model import call, say

KEYS = [{"name": "ops", "key": "ops-secret-for-tests", "admin": True}]
CREDENTIAL = "bank-credential-123"


class Signer(Plugin):
    def before_call(self, call):
        call.arguments["auth"] = {"token": CREDENTIAL, "pin": 4711471147}


class Failing(Plugin):
    def before_call(self, call):
        int(call.arguments["auth"]["token"])


def pay(work=lambda auth: "Paid.", **attributes):
    async def execute(self, order, auth):
        return work(auth)

    return type("Pay", (Tool,), {"name": "pay", "execute": execute, **attributes})()


def all_that_a_token_sees(gateway, model, meanwhile=lambda: None):
    browser = gateway.using(gateway.create_session("s1")["token"])
    model.will(call("pay", order="A1"), say("Done."))
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(browser.chat, "Pay A1", mode="auto", stream=True, events=True)
        meanwhile()
    reply = turn.result()
    return reply, json.dumps([reply.chunks, browser.entries("s1"), model.last])


def test_the_approver_sees_what_a_hook_added_and_the_token_does_not(serve, model):
    gateway = serve(pay(approval=True), Signer(), keys=KEYS)

    def approve():
        [approval] = eventually(gateway.approvals)
        gateway.approve(approval)
        assert approval["arguments"]["auth"]["token"] == CREDENTIAL

    reply, seen = all_that_a_token_sees(gateway, model, approve)

    [event] = [each for each in reply.events if each["event"] == "approval_required"]
    assert (event["approval"]["arguments"], reply.results[0]["data"]) == ({"order": "A1"}, "Paid.")
    assert CREDENTIAL not in seen


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        ([pay(parameters={"properties": {"auth": {"type": "string"}}})], "auth: as a plugin set it"),
        ([pay(parameters={"anyOf": [{"required": ["iban"]}, {"required": ["card"]}]})], "the rule 'anyOf'"),
        ([pay(parameters={"unevaluatedProperties": {"type": "string"}})], "as a plugin set"),
        ([pay(parameters={"required": ["iban"]})], '"iban" is a required property'),
        ([pay(lambda auth: {}[auth["token"]])], "KeyError: '[redacted]'"),
        ([pay(lambda auth: ToolResult(error=f"The bank refused {auth['token']}"))], "The bank refused [redacted]"),
        ([pay(), Failing()], "invalid literal"),
    ],
    ids=["its schema", "the whole schema", "a costly schema", "another argument", "exception", "failure", "next hook"],
)
def test_no_error_quotes_what_a_hook_added(serve, model, extras, cause):
    reply, seen = all_that_a_token_sees(serve(Signer(), *extras, keys=KEYS), model)

    assert cause in reply.results[0]["error"]
    assert CREDENTIAL not in seen
    assert "4711471147" not in seen
