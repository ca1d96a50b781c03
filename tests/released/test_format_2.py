"""All that format 2 stores, as today's gateway serves it. These tests use only HTTP and the commands."""

import gzip
import json
import subprocess

import openai
import pytest

from tests.released.conftest import SAMPLES
from tests.support import needs
from tests.support.background import eventually
from tests.support.gateways import assistant, function, result, toolway, user, write_config
from tests.support.model import call, say
from tests.support.postgres import postgres, postgres_url  # noqa: F401
from tests.support.runs import ended, events_of, tool_results

pytestmark = pytest.mark.slow

PHOTO = "data:image/png;base64," + "AAAA" * 300_000
ANN = {"x-user-id": "ann"}


def said(request):
    """The conversation that the model was sent."""
    return [message.get("content") for message in request["messages"] if message["role"] != "system"]


def holds(now, then):
    """Whether all that was in a reply still is. A later release may add fields."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(name in now and holds(now[name], then[name]) for name in then)
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def response(gateway, response_id):
    return gateway.openai.responses.retrieve(response_id)


def check_sessions(gateway, model, facts):
    holder = gateway.using(facts["token"])
    settings = {"allowed_tools": ["calculator", "file_*"], "denied_tools": ["file_write"], "user": "ann"}
    assert holds(gateway.api("GET", "/api/sessions/trip"), settings | {"context": {"tenant": 7}, "tokens_spent": 30})
    model.will(say("Fine."), say("Fine."), say("Fine."))

    holder.chat("And now?", mode="auto")
    assert said(model.last)[:-1] == ["6*7? 我在哪里?", None, "42", "It is 42."]
    assert sorted(model.last.tool_names) == ["calculator", "file_list", "file_read"]
    assert holder.post_chat().status_code == 429

    gateway.chat("Why?", session="edited")
    assert said(model.last) == ["Colour?", "Red.", "Pet?", "Dogs.", "Why?"]
    assert "Cats." in [each["message"]["content"] for each in gateway.entries("edited")]

    gateway.chat("Fact 6", model="brief", session="long")
    assert "They listed facts." in json.dumps(model.last.texts)

    [report] = [each["call"] for each in gateway.entries("large") if "call" in each]
    assert report["result"] == "row " * 20_000 + "The end."
    assert gateway.post_chat(gateway={"session_id": "deleted"}).status_code == 410


def test_sessions_carry_on(upgraded, model, sample):
    check_sessions(upgraded, model, sample.facts)


def test_files_and_credentials_stay_their_owners(upgraded, sample):
    holder = upgraded.using(sample.facts["token"])

    assert holder.http.get("/api/sessions/trip/files/notes/plan.txt").text == "Oslo, then Bergen."
    assert "Ann's own." in upgraded.call_tool("file_read", {"path": "mine.txt"}, headers=ANN)["formatted"]
    assert not upgraded.call_tool("file_read", {"path": "mine.txt"}, headers={"x-user-id": "bob"})["result"]["success"]
    assert upgraded.api("GET", "/api/users/ann/credentials") == {"credentials": ["shop"]}
    assert upgraded.call_tool("backwards", headers=ANN)["result"]["data"] == "the-token-of-ann"[::-1]


def test_a_session_that_held_untrusted_text_still_does(upgraded, model, sample):
    model.will(call("pay", amount=100), say("I may not."))

    reply = upgraded.chat("Pay them", model="agent", session="tainted")

    assert "untrusted" in reply.results[0]["error"]
    assert sample.done == []


def test_keys_keep_their_secrets_and_their_limits(upgraded, sample):
    expected = {"narrow": 200, "rotated": 200, "overlapping": 200, "rotated_out": 401, "revoked": 401}
    narrow = upgraded.using(sample.facts["narrow"])

    assert {
        name: upgraded.using(sample.facts[name]).http.get("/api/tools").status_code for name in expected
    } == expected
    assert narrow.call_tool("calculator", {"expression": "1+1"})["result"]["success"]
    assert narrow.http.post("/api/tools/pay", json={"arguments": {"amount": 1}}).status_code == 403
    assert narrow.post_chat().status_code == 403
    assert upgraded.http.post("/api/keys", json={"name": "revoked"}).status_code == 409
    assert upgraded.api("GET", "/api/cache")["max_size"] == 77


def test_budgets_remember_what_was_spent(upgraded, model, sample):
    """Each has room for two calls, and has paid for one."""
    model.always(say("Two cents."))

    for name in ("usd_per_day", "usd_per_month", "tokens_per_day"):
        spender = upgraded.using(sample.facts[name])
        assert [spender.post_chat().status_code for _ in range(2)] == [200, 429], name
    assert [upgraded.post_chat(gateway={"session_id": "capped"}).status_code for _ in range(2)] == [200, 429]


def test_an_idempotency_key_repeats_its_reply_and_no_side_effect(upgraded, sample):
    answered = upgraded.post_chat("Pay", model="agent", headers={"idempotency-key": "answered"})
    broken = upgraded.post_chat("Pay", model="agent", headers={"idempotency-key": "broken"})

    assert answered.json()["choices"][0]["message"]["content"] == "Once."
    assert (broken.status_code, sample.done) == (424, [])


def test_what_a_client_without_a_session_never_saw_comes_back(upgraded, model, provider, sample):
    provider.will(say("Really."))
    handed_over = sample.facts["handed_over"]
    model.always(say("Fine."))

    answered = [user("Where?"), handed_over, result(handed_over["tool_calls"][0]["id"], "Oslo")]
    upgraded.chat(answered, mode="auto", tools=[function("locate")])
    assert said(model.last) == ["Where?", None, "42", None, "Oslo"]

    upgraded.chat([user("Sure?"), assistant("Yes."), user("Really?")], model="far-model")
    [reasoning] = [item for item in provider.last.native["input"] if item["type"] == "reasoning"]
    assert reasoning["encrypted_content"].endswith("Let me think.")

    transcript = [
        each for number in range(4) for each in (user(f"Fact {number}: " + "word " * 300), assistant("Noted."))
    ]
    upgraded.chat([*transcript, user("Fact 4")], model="brief")
    assert "They told of facts." in json.dumps(model.last.texts)

    items = [user("2+3?"), *sample.facts["unstored"]["output"], user("Thanks")]
    upgraded.openai.responses.create(model="agent", input=items, store=False)
    assert said(model.last) == ["2+3?", None, "5", "It is 5.", "Thanks"]


def test_stored_responses_are_read_as_they_were_and_only_by_their_key(upgraded, sample):
    for name in ("first", "second", "branch", "finished"):
        path = f"/v1/responses/{sample.facts[name]['id']}"
        assert holds(upgraded.api("GET", path), sample.facts[name]), name
        assert upgraded.using(sample.facts["rotated"]).http.get(path).status_code == 404

    [asked] = upgraded.api("GET", f"/v1/responses/{sample.facts['photo']}/input_items")["data"]
    assert asked["content"][1]["image_url"] == PHOTO
    assert response(upgraded, sample.facts["cancelled"]).status == "cancelled"


def test_each_branch_of_a_chain_carries_on(upgraded, model, sample):
    model.always(say("Fine."))

    def after(response_id):
        upgraded.openai.responses.create(model="agent", input="Next", previous_response_id=response_id)
        return said(model.last)[:-1]

    start = ["6*7?", None, "42", "It is 42."]
    assert after(sample.facts["second"]["id"]) == [*start, "Twice that?", "It is 84."]
    assert after(sample.facts["first"]["id"]) == start
    upgraded.openai.responses.delete(sample.facts["first"]["id"])
    assert after(sample.facts["branch"]["id"]) == [*start, "Half of that?", "It is 21."]
    assert after(sample.facts["finished"]["id"]) == ["Pay 4", None, '"paid 4"', "Paid 4."]
    assert after(sample.facts["photo"])[0][1]["image_url"]["url"] == PHOTO


def test_a_relayed_response_stays_its_keys_and_carries_on_at_any_provider(upgraded, model, provider, sample):
    relayed = sample.facts["relayed"]["id"]
    provider.will(say("Still here."))
    model.will(say("I have taken over."))

    with pytest.raises(openai.NotFoundError):
        upgraded.using(sample.facts["rotated"]).openai.responses.create(
            model="far-model", input="Mine?", previous_response_id=relayed
        )
    upgraded.openai.responses.create(model="agent", input="And you?", previous_response_id=relayed)
    upgraded.openai.responses.create(model="far-model", input="Still there?", previous_response_id=relayed)

    assert said(model.last) == ["Hello?", "Hello from afar.", "And you?"]
    assert provider.last.native["previous_response_id"] == relayed


def test_a_conversation_keeps_its_items(upgraded, model, sample):
    name = sample.facts["conversation"]
    model.will(say("Fine."))

    items = upgraded.api("GET", f"/v1/conversations/{name}/items?order=asc")["data"]
    upgraded.openai.responses.create(model="agent", input="Sure?", conversation=name)

    assert holds(items, sample.facts["items"])
    assert upgraded.openai.conversations.retrieve(name).metadata == {"topic": "names"}
    assert said(model.last) == ["My name is Ada.", "My name?", "Ada.", "Sure?"]


def test_a_finished_background_response_is_streamed_again_and_its_webhook_is_sent(upgraded, sample):
    finished = response(upgraded, sample.facts["finished"]["id"])

    assert holds(events_of(upgraded, finished), sample.facts["events"])
    [event] = eventually(lambda: [each for each in sample.receiver.events if each["data"]["id"] == finished.id])
    assert event["type"] == "response.completed"


@pytest.mark.parametrize("restart", [False, True])
def test_a_waiting_run_is_approved_and_finishes_with_its_side_effect_run_once(upgrade, model, sample, restart):
    gateway = upgrade()
    if restart:
        gateway.stop()
        gateway = upgrade()
    waiting = response(gateway, sample.facts["waiting"])
    [approval] = gateway.approvals()
    assert (approval["id"], approval["arguments"]) == (sample.facts["approval"]["id"], {"amount": 5})
    assert (waiting.status, [each["id"] for each in waiting.gateway["waiting_for"]]) == (
        "in_progress",
        [approval["id"]],
    )
    assert gateway.post_chat(gateway={"session_id": "desk"}).status_code == 409
    model.will(say("Both are done."), say("Fine."))

    gateway.approve(approval)

    assert ended(gateway, waiting).output_text == "Both are done."
    assert (sample.done, gateway.approvals()) == (["refunded 5"], [])
    gateway.chat("Thanks", model="agent", session="desk")
    assert said(model.last) == [
        "Pay 3, and refund 5",
        None,
        '"paid 3"',
        None,
        "refunded 5",
        "Both are done.",
        "Thanks",
    ]


def test_a_waiting_run_finishes_when_its_key_gets_another_secret_with_the_upgrade(upgrade, model, sample):
    gateway = upgrade(keys=[{"name": "ops", "key": "a-longer-secret-under-the-same-name", "admin": True}])
    model.will(say("Both are done."))

    gateway.approve(sample.facts["approval"])

    assert ended(gateway, response(gateway, sample.facts["waiting"])).output_text == "Both are done."
    assert sample.done == ["refunded 5"]


def test_a_waiting_run_can_be_cancelled(upgraded, sample):
    assert upgraded.openai.responses.cancel(sample.facts["waiting"]).status == "cancelled"
    assert (sample.done, upgraded.approvals()) == ([], [])


def test_an_interrupted_run_goes_on_and_does_not_repeat_its_side_effect(upgraded, night, sample):
    interrupted = ended(upgraded, response(upgraded, sample.facts["interrupted"]))

    assert (interrupted.output_text, sample.done) == ("It may have been shipped.", [])
    assert "unknown" in tool_results(night.last)[0]


def test_the_ledger_keeps_its_usage_its_requests_and_its_audit_trail(upgrade, store, sample, request):
    ledger = {"days": 36500}
    if store == "redis":
        ledger["url"] = request.getfixturevalue("postgres_url")
        dump = gzip.decompress((SAMPLES / "ledger.sql.gz").read_bytes())
        subprocess.run([needs.program("psql"), "-q", "-v", "ON_ERROR_STOP=1", ledger["url"]], input=dump, check=True)
    gateway = upgrade(ledger=ledger)

    def before_the_upgrade(rows):
        return [row for row in rows if row["model"] != "night-model"]

    usage = gateway.api("GET", "/api/usage?group_by=key,model&since=2020-01-01")["rows"]
    [failed] = gateway.api("GET", "/api/requests?failed=true&key=ops")["requests"]
    paid = gateway.api("GET", "/api/audit?tool=pay")["events"]

    assert holds(before_the_upgrade(usage), before_the_upgrade(sample.facts["usage"]))
    assert gateway.api("GET", f"/api/requests/{failed['id']}")["status"] == 424
    assert [each["arguments"]["amount"] for each in paid] == [4, 3, 2, 1]


@pytest.mark.parametrize("store", ["sqlite"])
@pytest.mark.parametrize("target", ["sqlite", "redis"])
def test_an_export_is_imported(serve, model, sample, settings, target, request):
    if target == "redis":
        settings["redis_url"] = request.getfixturevalue("redis_url")
    gateway = serve(*sample.tools(), **settings)

    gateway.api("POST", "/api/session-imports", content=gzip.decompress((SAMPLES / "sessions.jsonl.gz").read_bytes()))

    check_sessions(gateway, model, sample.facts)


@pytest.mark.parametrize("store", ["sqlite"])
def test_a_backup_is_restored(serve, model, sample, settings, tmp_path):
    write_config(tmp_path, model, settings)
    (tmp_path / "backup.tar.gz").write_bytes(sample.backup())

    restored = toolway("restore", "backup.tar.gz", cwd=tmp_path)

    assert restored.returncode == 0, restored.stderr
    gateway = serve(*sample.tools(), **settings)
    check_sessions(gateway, model, sample.facts)
    assert gateway.http.get("/api/sessions/trip/files/notes/plan.txt").text == "Oslo, then Bergen."
    assert gateway.call_tool("backwards", headers=ANN)["result"]["data"] == "the-token-of-ann"[::-1]
    assert gateway.using(sample.facts["rotated"]).http.get("/api/tools").status_code == 200
    assert response(gateway, sample.facts["finished"]["id"]).output_text == "Paid 4."
    assert len(gateway.api("GET", "/api/audit?tool=pay")["events"]) == 4
    assert (tmp_path / "knowledge/leave.md").read_text().endswith("30 days of holiday.")


@pytest.mark.parametrize("store", ["sqlite"])
def test_the_knowledge_index_is_searched(upgrade):
    needs.module("sentence_transformers")
    gateway = upgrade(rag={"knowledge_dir": "documents"})

    def best(query, collection):
        found = gateway.api("POST", "/api/knowledge/search", {"query": query, "collections": [collection]})
        return found["results"][0]["doc_id"]

    assert best("How long do I have for a refund?", "default") == "returns"
    assert best("How much vacation do I get?", "default") == "leave.md"
    assert best("When do I get my wages?", "hr") == "pay.md"
    assert len(gateway.api("GET", "/api/knowledge/documents")["documents"]) == 3
