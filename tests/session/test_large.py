"""Long tapes and large values: a turn reads what its prompt needs, and nothing is lost by that."""

import json

import pytest

from gateway import MemoryStore, tool
from gateway.session import reader
from gateway.session.values import LEFT_OUT
from gateway.store.base import PIECE_BYTES
from tests.support.gateways import assistant, function, result, system, user
from tests.support.model import Answer, call, say

SMALL_WINDOW = {"context_tokens": 2000}


class Counting(MemoryStore):
    rows_read = bytes_read = 0

    async def scan(self, *arguments, **options):
        records = await super().scan(*arguments, **options)
        self.rows_read += len(records)
        self.bytes_read += sum(len(record.value) for record in records)
        return records

    async def get(self, owner, *names):
        values = await super().get(owner, *names)
        self.bytes_read += sum(len(value) for value in values if value)
        return values


def photo(number, size=100_000):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{number:04}{'A' * size}"}}


def showing(text, *photos):
    return user([{"type": "text", "text": text}, *photos])


def chatter(count):
    return [(assistant if n % 2 else user)(f"Message {n}") for n in range(count)]


def import_tape(gateway, session, messages):
    record = {"key": "default", "session_id": session, "last_entry": len(messages) + 1}
    lines = [{"format": "toolway-session", "version": 1, "session": record}]
    lines.append({"id": 1, "kind": "system", "message": system("Be brief.")})
    for number, message in enumerate(messages, 2):
        lines.append({"id": number, "parent_id": number - 1 if number > 2 else None, "kind": "message"})
        lines[-1]["message"] = message
    gateway.api("POST", "/api/session-imports", content="\n".join(map(json.dumps, lines)))


@pytest.fixture
def restarted(serve, model):
    """Starts a gateway that has nothing in memory, on the same store. Its session `s1` has a bookmark."""
    store = Counting()
    model.always(say("Fine.").but(usage=None))  # from a usage, each gateway would learn a scale of its own

    def start(**config):
        store.rows_read = 0
        return serve(store=store, **{"upstream": SMALL_WINDOW} | config)

    import_tape(first := start(), "s1", chatter(2000))
    first.chat("One", session="s1")
    return start


def test_a_turn_reads_no_more_of_a_longer_tape(restarted):
    import_tape(gateway := restarted(), "s2", chatter(6000))
    gateway.chat("One", session="s2")
    read = []
    for session in ("s1", "s2"):
        (gateway := restarted()).chat("Two", session=session, headers={"idempotency-key": session})
        read.append(gateway.kit.store.rows_read)

    assert read[0] == read[1] < 500


@pytest.mark.slow
def test_a_tape_that_outgrows_memory_lets_go_of_its_beginning(restarted, model, monkeypatch):
    monkeypatch.setattr(reader, "LARGEST_KEPT_BYTES", 1 << 20)
    import_tape(gateway := restarted(), "s2", chatter(2000))
    for text in ("One", "Two"):
        gateway.chat(text, session="s2")

    uid = gateway.run(gateway.kit.sessions.get_session("s2")).record.uid
    assert len(gateway.kit.sessions._tapes.get(uid).seen) < 500
    assert model.last.texts[-3:] == ["One", "Fine.", "Two"]


REQUESTS = {
    "new messages": {"messages": [user("Two")]},
    "the end of the transcript": {"messages": [user("One"), assistant("Fine."), user("Two")]},
    "the whole transcript": {"messages": [*chatter(2000), user("One"), assistant("Fine."), user("Two")]},
    "a recent edit": {"messages": [*chatter(2000)[-4:], user("Other")]},
    "an early edit": {"messages": [*chatter(10), user("Other")]},
    "a replacement": {"messages": [user("Other")], "history": "replace"},
    "after an early entry": {"messages": [user("Two")], "history_after": 7},
    "after a late entry": {"messages": [user("Two")], "history_after": 1995},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REQUESTS)
def test_a_bookmark_changes_no_prompt(restarted, model, name):
    import_tape(whole := restarted(), "s2", chatter(2000))
    whole.chat("One", session="s2")
    bystander = restarted()
    bystander.call_tool("calculator", {"expression": "1"}, session="s1")  # it now holds the tape from the bookmark on
    prompts = []
    for session, first, second in (("s2", whole, whole), ("s1", restarted(), bystander)):
        first.chat(**REQUESTS[name], session=session)
        second.chat("Three", session=session)
        prompts.append([request["messages"] for request in model.requests[-2:]])

    assert prompts[0] == prompts[1]


@pytest.mark.slow
def test_a_larger_window_reaches_back_past_the_bookmark(restarted, model):
    restarted(upstream={"context_tokens": 100_000}).chat("Two", session="s1")

    assert model.last["messages"][:-3] == [system("Be brief."), *chatter(2000)]


@pytest.mark.slow
def test_a_summary_from_before_the_bookmark_is_carried_on(restarted, model):
    model.always(lambda request: say("They counted." if "Summarize" in request.texts[0] else "Fine."))
    gateway = restarted()
    gateway.chat("Two", session="s1", mode="auto", allow=[])
    gateway.chat([user("Two"), assistant("Fine."), *chatter(1500), user("Three")], session="s1")
    gateway.chat("Four", session="s1")
    model.requests.clear()

    restarted().chat("Five", session="s1", mode="auto", allow=[])

    assert model.requests[0].texts[1].startswith("Summary so far:\nThey counted.")
    assert model.last.texts[:2] == ["Be brief.", "Message 0"]


def test_photos_outside_the_window_are_not_read(serve, model):
    store = Counting()
    model.always(say("Nice."))
    first = serve(store=store, upstream=SMALL_WINDOW)
    for number in range(12):
        first.chat([showing("Look", photo(number))], session="s1")
    store.bytes_read = 0

    serve(store=store, upstream=SMALL_WINDOW).chat("Well?", session="s1")

    sent = [part for text in model.last.texts if isinstance(text, list) for part in text if "image_url" in part]
    assert sent == [photo(0), photo(11)]
    assert store.bytes_read < 220_000


def test_a_prompt_has_no_more_attachments_than_a_request_could(serve, model):
    gateway = serve(limits={"body_bytes": 250_000})
    model.always(say("Nice."))
    for number in range(3):
        gateway.chat([showing("Look", photo(number))], session="s1")

    gateway.chat("Well?", session="s1")

    assert [text[1] for text in model.last.texts[:6:2]] == [{"type": "text", "text": LEFT_OUT}, photo(1), photo(2)]


def test_a_photo_is_stored_once(gateway, model, tmp_path):
    model.always(say("Nice."))
    for number in range(4):
        gateway.chat([showing(f"Look {number}", photo(0, 1_000_000))], session="s1")
    gateway.stop()

    assert 1_000_000 < (tmp_path / ".toolway/sessions.db").stat().st_size < 1_500_000


@pytest.mark.slow
def test_large_messages_come_back_whole_by_every_way(serve, model, place):
    kind, url = place
    config = {"redis_url": url, "store": MemoryStore() if kind == "memory" else None}
    asked = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"a": "é" * 9000})}}
    messages = [
        system("Rule. " * 9000),
        showing("Long " * 9000, photo(1, PIECE_BYTES), *[{"type": "text", "text": "a"}] * 2000),
        {"role": "assistant", "content": None, "tool_calls": [asked]},
        result("c1", "Found " * 9000),
    ]
    model.always(say(answer := "Word " * 9000))
    serve(**config).chat(messages, session="s1")
    messages += [assistant(answer), user("More")]

    (gateway := serve(**config)).chat(messages[1:], session="s1")

    assert model.last["messages"] == messages
    exported = gateway.http.get("/api/sessions/s1/export").content
    gateway.api("DELETE", "/api/sessions/s1")
    gateway.api("POST", "/api/session-imports", content=exported)
    assert [entry["message"] for entry in gateway.entries("s1")][:-1] == messages
    assert gateway.run(gateway.run(gateway.kit.sessions.get_session("s1")).get_messages())[:-1] == messages


def test_a_page_of_entries_ends_early_when_they_are_large(gateway, model, monkeypatch):
    monkeypatch.setattr(reader, "PAGE_BYTES", 150_000)
    model.always(say("Nice."))
    token = gateway.create_session("s1", model="test-model")["token"]
    for number in range(2):
        gateway.chat([showing("Look", photo(number))], session="s1")

    for client in (gateway, gateway.using(token)):
        pages = [client.api("GET", f"/api/sessions/s1/entries?after={after}") for after in (0, 2)]
        assert [(len(page["entries"]), page["next"]) for page in pages] == [(2, 2), (2, None)]
        assert pages[1]["entries"][0]["message"] == showing("Look", photo(1))


def test_large_hidden_steps_are_restored_without_the_session(gateway, model):
    thought = "Hm. " * 9000
    model.will(say(thought) + call("calculator", expression="6*7"), call("locate"), say("Done."))
    reply = gateway.chat("Go", mode="auto", session="s1", tools=[function("locate")])

    resent = [user("Go"), reply.message, result(reply.calls[0]["id"], "Here")]
    gateway.chat(resent, mode="auto", tools=[function("locate")])

    assert model.last.texts[1] == thought


@pytest.mark.slow
def test_eighteen_results_of_ten_megabytes_pass_through_redis_in_pieces(serve, model, own_redis):
    @tool(side_effects=False)
    def dump(number: int) -> str:
        return f"{number:02}" * 5_000_000

    own_redis.client.config_set("appendonly", "no")
    own_redis.client.config_set("client-query-buffer-limit", 3 * PIECE_BYTES)
    own_redis.client.config_set("client-output-buffer-limit", f"normal {3 * PIECE_BYTES} 0 0")
    model.will(sum((call("dump", number=n) for n in range(18)), Answer()), say("Done."), say("Still here."))
    options = {"session": "s1", "mode": "auto", "allow": ["dump"], "format": "text"}
    config = {"redis_url": own_redis.url, "upstream": {"context_tokens": 1_000_000}}

    assert serve(dump, **config).chat("Go", **options).text == "Done."
    other = serve(dump, **config)
    assert other.chat("And?", **options).text == "Still here."

    [last] = other.api("GET", "/api/sessions/s1/entries?after=19&limit=1")["entries"]
    assert last["call"]["result"] == "17" * 5_000_000


def test_a_timeline_reads_only_the_latest_of_many_large_values(gateway, model, monkeypatch):
    monkeypatch.setattr(reader, "PAGE_BYTES", 150_000)
    model.always(say("Nice."))
    for number in range(2):
        gateway.chat([showing("Look", photo(number))], session="s1")

    entries = gateway.run(gateway.run(gateway.kit.sessions.get_session("s1")).reader.timeline(0, 10))

    assert [entry.message["content"][1] for entry in entries[::2]] == [{"type": "text", "text": LEFT_OUT}, photo(1)]
