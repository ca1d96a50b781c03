"""One suite for SQLite and for PostgreSQL."""

import csv
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from gateway import tool
from gateway.records.ledger.rows import AuditEvent, RequestRecord, Rows
from tests.support.background import eventually
from tests.support.model import CUT, DONE, call, chunk, say, stream, whole

OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
SERVER_ERROR = {"error": {"message": "The server had an error while processing your request.", "type": "server_error"}}
BAD_KEY = {"error": {"message": "Incorrect API key provided: upstream-secret.", "code": "invalid_api_key"}}


@tool(side_effects=True, approval=True)
async def refund(order: str, password: str = "") -> str:
    """Refund an order."""
    return f"Refunded {order}"


def requests(gateway, **filters):
    return gateway.api("GET", "/api/requests", params=filters)["requests"]


def record_of(gateway, response):
    return gateway.api("GET", f"/api/requests/{response.headers['x-request-id']}")


def events(gateway, **filters):
    return gateway.api("GET", "/api/audit", params=filters)["events"]


def usage(gateway, **query):
    return gateway.api("GET", "/api/usage", params=query)["rows"]


def pick(record, *names):
    return tuple(record[name] for name in names)


def test_a_request_keeps_each_try_and_tool_call_across_a_restart(start, model):
    gateway = start(upstream={"retries": 1})
    cached = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    refusal = whole(SERVER_ERROR, 500, {"x-request-id": "req_theirs", "retry-after": "0"})
    model.will(refusal, call("calculator", expression="6*7"), say("Private answer").but(usage=cached))

    response = gateway.using("web-secret-for-tests").post_chat("Private question", model="agent", user="ann")
    gateway.stop()
    record = record_of(start(), response)

    assert pick(record, "key", "user", "model", "upstream", "status") == ("web", "ann", "agent", "main", 200)
    assert pick(record, "error", "input_tokens", "cached_tokens", "output_tokens") == (None, 20, 4, 10)
    assert record["usd"] == pytest.approx(0.02 + 0.0164)
    assert [pick(each, "status", "request_id") for each in record["model_calls"]][:2] == [
        (500, "req_theirs"),
        (200, None),
    ]
    assert "The server had an error" in record["model_calls"][0]["message"]
    [called] = record["tool_calls"]
    assert pick(called, "tool_name", "arguments", "outcome") == ("calculator", {"expression": "6*7"}, "ok")
    assert "Private" not in str(record)


def test_every_kind_of_failure_has_its_cause_and_its_key(start, model):
    keys = [{"name": "ops", "key": "admin-secret-for-tests", "admin": True}]
    gateway = start(
        keys=[*keys, {"name": "web", "key": "web-secret-for-tests", "requests_per_minute": 4, "models": ["t*"]}]
    )
    web, text = gateway.using("web-secret-for-tests"), chunk({"content": "Some words so far"})
    model.will(whole(BAD_KEY, 401), stream(text, OVERLOADED, DONE), stream(text, CUT))

    web.post_chat(model="tiny")
    for _ in range(2):
        web.post_chat(stream=True)
    web.post_chat(model="forbidden")
    web.post_chat()
    gateway.using("wrong").post_chat()
    gateway.http.get("/favicon.ico")
    gateway.http.post("/dashboard/sign-in", data={"key": "wrong"})

    found = requests(gateway)[::-1]
    assert found == requests(gateway, failed=True)[::-1]
    assert [pick(each, "key", "model", "status") for each in found] == [
        ("web", "tiny", 401),
        ("web", "test-model", 200),
        ("web", "test-model", 200),
        ("web", "forbidden", 403),
        ("web", None, 429),
        (None, None, 401),
    ]
    causes = ["provided: [redacted]", "Overloaded", "broke off", "not permitted", "requests_per_minute", "not valid"]
    assert [cause for cause, each in zip(causes, found, strict=True) if cause not in each["message"]] == []
    assert found[2]["output_tokens"] > 0, "a stream that was cut is paid for"
    assert found[2]["usd"] > 0
    assert len(requests(gateway, failed_upstream="main")) == 3


def test_requests_are_filtered_and_paged_and_usage_is_summed(start, model):
    gateway = start()
    model.always(say("Hi"))
    web = gateway.using("web-secret-for-tests")
    web.post_chat(user="=cmd|' /C calc'!A0", stream=True)
    middle = datetime.now(UTC)
    web.post_chat(user="a\0b", headers={"x-session-id": "s1"})
    gateway.post_chat(model="no-price")

    def count(**filters):
        return len(requests(gateway, **filters))

    assert [count(key="web"), count(user="a\0b"), count(session_id="s1"), count(key="ops", model="no-price")] == [
        2,
        1,
        1,
        1,
    ]
    assert [count(since=middle.isoformat()), count(until=middle.timestamp()), count(failed=False)] == [2, 1, 3]
    assert count(since=middle.date(), until=datetime.now(UTC).date(), key="") == 3
    first = gateway.api("GET", "/api/requests?limit=2")
    assert first["requests"] + requests(gateway, after=first["next"]) == requests(gateway)
    by_model = [pick(row, "model", "requests", "usd", "unpriced_tokens") for row in usage(gateway, group_by="model")]
    assert by_model == [("no-price", 1, None, 15), ("test-model", 2, 0.04, 0)]
    assert [row["requests"] for row in usage(gateway, since=middle.isoformat(), group_by="key")] == [1, 1]
    lines = list(csv.DictReader(gateway.http.get("/api/usage?group_by=user,day&format=csv").text.splitlines()))
    assert [pick(line, "user", "usd") for line in lines] == [
        ("", ""),
        ("'=cmd|' /C calc'!A0", "0.02"),
        ("a\\0b…59b271ae1bbcb1d3", "0.02"),  # its digest tells it from a name with a real backslash
    ]
    for query in ("requests?since=yesterday", "requests?after=x", "usage?group_by=colour"):
        assert gateway.http.get(f"/api/{query}").status_code == 400


def test_the_audit_trail_says_who_asked_who_decided_and_who_deleted(start):
    gateway, onlooker = start(refund), start()  # the second sees only what is on disk
    web, arguments = gateway.using("web-secret-for-tests"), {"order": "A1 upstream-secret", "password": "hunter2"}

    with ThreadPoolExecutor() as pool:
        for decision in ({"approve": True}, {"approve": False, "reason": "Twice"}):
            asked = pool.submit(web.call_tool, "refund", arguments, session="s1", headers={"x-user-id": "ann"})
            [approval] = eventually(gateway.approvals)
            gateway.api("POST", f"/api/approvals/{approval['id']}", decision)
            assert events(onlooker, kind="decision")[0]["reason"] == decision.get("reason")
            asked.result()
    web.api("DELETE", "/api/sessions/s1")
    gateway.api("PATCH", "/api/cache", {"ttl": 5})

    trail = events(onlooker)[::-1]
    assert [pick(each, "kind", "key", "outcome", "approver", "reason") for each in trail] == [
        ("tool_call", "web", "ok", "ops", None),
        ("decision", "web", "approved", "ops", None),
        ("tool_call", "web", "refused", "ops", "Twice"),
        ("decision", "web", "refused", "ops", "Twice"),
        ("deletion", "web", "ok", None, None),
        ("admin", "ops", "ok", None, None),
    ]
    assert trail[0]["arguments"] == {"order": "A1 [redacted]", "password": "[redacted]"}
    assert pick(trail[-1], "action", "arguments") == ("PATCH /api/cache", {"ttl": 5})
    assert len(events(gateway, tool="refund", user="ann", key="web")) == 4


def test_arguments_are_masked_by_their_names(start):
    secret = ["secret_key", "access_key", "credentials", "secretAccessKey", "X-Api-Key", "passphrase", "private_key"]
    ordinary = dict.fromkeys(["key", "issue_key", "sort_key", "signature", "max_tokens", "author"], "readable")
    gateway = start()

    @tool(side_effects=True)
    async def connect(options: dict[str, str]) -> str:
        """Connect."""
        return "Connected"

    gateway.kit.registry.add(connect)
    gateway.call_tool("connect", {"options": dict.fromkeys(secret, "hunter2") | ordinary})

    [event] = events(gateway, tool="connect")
    assert event["arguments"] == {"options": dict.fromkeys(secret, "[redacted]") | ordinary}


def test_content_is_kept_only_when_asked_for(start, model, streamed):
    gateway = start(ledger={"content": True})
    model.will(say("There are three."))

    [kept] = record_of(gateway, gateway.post_chat("How many? web-secret-for-tests", stream=streamed))["model_calls"]

    assert "How many? [redacted]" in kept["prompt"]
    assert kept["answer"] == "There are three."


@pytest.mark.parametrize("name", ["x" * 300, "twk_" + "x" * 30, "a\0b"], ids=["cut", "masked", "escaped"])
def test_a_user_is_found_by_their_own_name_and_by_the_one_that_is_shown(start, model, name):
    gateway = start()
    model.always(say("Hi"))
    gateway.post_chat(user=name)
    gateway.post_chat(user=name + "2")

    [found] = requests(gateway, user=name)

    assert requests(gateway, user=found["user"]) == [found]


def test_old_detail_goes_and_its_daily_totals_stay(start, model):
    gateway = start(ledger={"days": 2})
    model.will(say("Hi"))
    record = msgspec.convert(record_of(gateway, gateway.post_chat()), RequestRecord)
    record.created_at -= timedelta(days=3)

    gateway.kit.ledger.writer.add_request(record)
    assert len(requests(gateway)) == 2
    gateway.run(gateway.kit.ledger.prune())

    assert len(requests(gateway)) == 1
    assert [row["usd"] for row in usage(gateway, group_by="day", since=time.time() - 3 * 86400)] == [0.02, 0.02]


def test_a_clock_that_is_fast_for_a_moment_prunes_nothing(start, model, monkeypatch):
    gateway = start(ledger={"days": 2})
    model.will(say("Hi"))
    record_of(gateway, gateway.post_chat())
    true_time = time.time

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + 3 * 86400)
        gateway.run(gateway.kit.ledger.prune())

    assert len(requests(gateway)) == 1


def test_old_figures_of_every_kind_leave_the_charts(start):
    gateway = start(ledger={"days": 2})
    ledger = gateway.kit.ledger
    long_ago = datetime.now(UTC) - timedelta(days=3)
    event = AuditEvent(id="e", kind="tool_call", created_at=long_ago, key="web", outcome="ok", duration_ms=1)
    event.prefetch = True

    def kinds():
        rows = gateway.run(ledger.database.read("SELECT kind FROM slots WHERE kind IN ('tool', 'prefetch')"))
        return {kind for (kind,) in rows}

    gateway.run(ledger.writer.keep(Rows(events=[event])))
    assert kinds() == {"tool", "prefetch"}
    gateway.run(ledger.prune())

    assert kinds() == set()


def test_a_turn_and_the_model_calls_inside_its_tools_are_one_record(start, model):
    @tool
    async def title() -> str:
        """Ask a model, as a search does to rewrite its query."""
        return (await gateway.kit.models.complete([{"role": "user", "content": "Name it."}]))[0]

    gateway = start(title)
    model.will(call("title"), say("Kettles"), say("Done"))

    gateway.run(gateway.kit.agent.run("Go", user="ann", session_id="s1"))

    [record] = requests(gateway)
    assert pick(record, "route", "key", "user", "input_tokens") == ("turn", "default", "ann", 30)
    assert gateway.run(gateway.kit.sessions.get_session("s1")).record.tokens_spent == 45
