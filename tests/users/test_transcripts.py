"""A client of Responses that resends its whole transcript, with no ids."""

import io
import itertools
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.config import DEFAULT_KEY
from gateway.runs import transcripts
from tests.support.background import eventually
from tests.support.gateways import assistant, payloads, system, user
from tests.support.model import call, fail, say, whole
from tests.support.stores import WatchedStore
from tests.support.wire import post_response, respond

pytestmark = pytest.mark.slow

OPENING = [user("<opening> " + "words " * 800), assistant("Hello.")]
NO_CONTENT = {"content": False}


def transcript(turns):
    """As it is sent for the turn of that number."""
    items = list(OPENING)
    for number in range(turns):
        items += [user(f"<question {number}>"), assistant("Noted.")]
    return [*items, user(f"<question {turns}>")]


def talk(gateway, turns, /, **fields):
    return [post_response(gateway, transcript(number), **fields).json()["id"] for number in range(turns)]


def input_of(gateway, response_id):
    items = gateway.openai.responses.input_items.list(response_id, order="asc", limit=100)
    return [{"role": item.role, "content": item.content[0].text} for item in items]


def held(gateway, store):
    return gateway.run(store.everything())


@pytest.fixture
def store():
    return WatchedStore()


@pytest.mark.parametrize(
    "fields", [{}, {"model": "test-model"}, {"gateway": {"session_id": "s"}}], ids=["auto", "standard", "session"]
)
def test_it_is_stored_once(serve, store, model, fields):
    gateway = serve(store=store)
    model.always(say("Noted."))

    made = talk(gateway, 20, **fields)

    is_on_a_tape_too = "gateway" in fields
    assert held(gateway, store).count(b"<opening>") == 1 + is_on_a_tape_too
    assert [input_of(gateway, made[number]) for number in (0, 7, 19)] == list(map(transcript, (0, 7, 19)))


@pytest.mark.parametrize("api", ["responses"])
def test_it_is_stored_once_where_it_is_relayed(serve, store, model):
    gateway = serve(store=store)
    numbers = itertools.count()
    model.checks_other_apis = False
    model.always(lambda _: whole({"id": f"resp_{next(numbers)}", "object": "response", "output": []}))

    assert talk(gateway, 5, model="test-model")[-1] == "resp_4"

    assert held(gateway, store).count(b"<opening>") == 1


def test_a_short_input_is_not_looked_up(serve, store, model):
    gateway = serve(store=store)
    model.always(say("Noted."))

    respond(gateway, [user("Hi"), assistant("Hello."), user("Well?")])
    respond(gateway, OPENING[:1])

    assert [owner for owner in store.owners if owner.startswith("transcript:")] == []


def test_deleting_a_response_removes_what_is_only_its_own(serve, store, model):
    gateway = serve(store=store)
    model.always(say("Noted."))
    made = talk(gateway, 5)

    gateway.openai.responses.delete(made[3])
    assert input_of(gateway, made[4]) == transcript(4)
    gateway.api("DELETE", f"/api/sessions/{made[4]}")
    gateway.openai.responses.delete(made[0])

    assert [f"<question {number}>".encode() in held(gateway, store) for number in (2, 3, 4)] == [True, False, False]
    assert [input_of(gateway, each) for each in made[1:3]] == [transcript(1), transcript(2)]
    respond(gateway, transcript(3))
    assert held(gateway, store).count(b"<opening>") == 1


def test_requests_and_deletions_at_once_harm_no_other_and_leave_nothing(start, site, model):
    gateway = start(ledger=site.settings["ledger"] | NO_CONTENT)

    def ask_and_delete(turns):
        response_id = respond(gateway, transcript(turns))["id"]
        assert input_of(gateway, response_id) == transcript(turns)
        gateway.openai.responses.delete(response_id)

    made = talk(gateway, 3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask_and_delete, [2, 3, 3, 4, 2, 5] * 3))
        assert [input_of(gateway, each) for each in made] == list(map(transcript, range(3)))
        list(pool.map(gateway.openai.responses.delete, made))

    gateway.run(gateway.kit.sessions.store.scrub())
    assert site.traces("<opening>") == []


def test_it_lasts_as_long_as_its_latest_response(serve, store, model, monkeypatch):
    gateway = serve(store=store, sessions={"ttl": 1000})
    model.always(say("Noted."))
    real_time = time.time
    monkeypatch.setattr("gateway.store.base._JUMP_LASTS_SECONDS", 0)

    def move_clock(seconds):
        monkeypatch.setattr(time, "time", lambda: real_time() + seconds)

    first, _ = talk(gateway, 2)
    move_clock(600)
    last = respond(gateway, transcript(2))["id"]
    move_clock(1200)

    assert gateway.http.get(f"/v1/responses/{first}").status_code == 404
    assert input_of(gateway, last) == transcript(2)
    move_clock(1800)
    eventually(lambda: b"<opening>" not in held(gateway, store))


def test_users_and_keys_share_nothing(serve, store, model):
    keys = [{"name": name, "key": f"{name}-secret-for-tests"} for name in ("web", "other")]
    gateway = serve(store=store, keys=keys)
    model.always(say("Noted."))

    for key, name in (("web", "ann"), ("web", "bob"), ("web", None), ("other", "ann")):
        talk(gateway, 2, user=name, headers={"authorization": f"Bearer {key}-secret-for-tests"})

    assert held(gateway, store).count(b"<opening>") == 4


def test_it_is_exported_and_erased_with_its_user(start, site):
    gateway = start()
    in_a_session = {"gateway": {"session_id": "shared"}}
    bobs = respond(gateway, [user("Mine " * 1000), assistant("Yes."), user("Well?")], user="bob", **in_a_session)
    talk(gateway, 2, user="ann", **in_a_session)
    made = talk(gateway, 2, user="ann")

    export = zipfile.ZipFile(io.BytesIO(gateway.http.get("/api/users/ann/export").content))
    assert b"<opening>" in export.read(f"sessions/{made[1]}/responses.jsonl")
    gateway.api("DELETE", "/api/users/ann")

    assert site.traces("<opening>") == []
    assert len(input_of(gateway, bobs["id"])) == 3


def test_the_same_words_bring_no_steps_of_another_chat(shop, model):
    gateway = shop.open()
    model.will(call("echo", x=4711), say("Noted."), say("I do not know."))

    talk(gateway, 2)

    assert "tool" not in model.last.roles


@pytest.mark.parametrize("by", ["previous_response_id", "items"])
def test_a_follower_gets_the_transcript_the_steps_and_the_files(shop, model, by):
    gateway = shop.open()
    model.will(say("Noted."), call("file_write", path="note.txt", content="Kept"), say("Noted."))
    first = respond(gateway, transcript(0))
    second = respond(gateway, transcript(1))
    gateway.openai.responses.delete(first["id"])

    for question in ("Read it", "Read it again"):
        model.will(call("file_read", path="note.txt"), say("Read."))
        if by == "items":
            respond(gateway, [*transcript(1), *second["output"], user(question)])
        else:
            respond(gateway, question, previous_response_id=second["id"])

        assert model.last.texts[1:6] == [each["content"] for each in transcript(1)]
        assert model.last.roles[6:] == ["assistant", "tool", "assistant", "user", "assistant", "tool"]
        assert "Kept" in model.last.texts[-1]


def test_its_words_stay_its_users_when_another_follows_it(start, site):
    gateway = start(ledger=site.settings["ledger"] | NO_CONTENT)
    anns = respond(gateway, transcript(1), user="ann")
    respond(gateway, "Mine", user="bob", previous_response_id=anns["id"])

    export = zipfile.ZipFile(io.BytesIO(gateway.http.get("/api/users/bob/export").content))
    assert [
        name for name in export.namelist() if name.startswith("sessions/") and b"<opening>" in export.read(name)
    ] == []
    gateway.api("DELETE", "/api/users/ann")

    assert site.traces("<opening>") == []


def test_followers_at_once_each_get_it_and_its_instructions_once(serve, store, model):
    gateway = serve(store=store)
    model.always(say("Noted."))
    first = respond(gateway, [system("Be brief."), *transcript(1)])

    def follow(text):
        return respond(gateway, [system("Be brief."), user(text)], previous_response_id=first["id"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(follow, "abcd"))

    before = [*(each["content"] for each in transcript(1)), "Noted."]
    assert sorted(request.texts[1:] for request in model.requests[1:]) == [[*before, text] for text in "abcd"]
    assert held(gateway, store).count(b"<opening>") == 2


def test_a_follower_is_told_of_the_file_that_was_edited_and_of_no_fresh_copy(shop, model):
    gateway = shop.open()
    file = {"type": "input_file", "filename": "a.csv", "file_data": "data:text/csv;base64,YSxi"}
    model.will(call("file_write", path="a.csv", content="Edited"), say("Done."), say("Yes."))
    first = respond(gateway, [*OPENING, user([file])])

    respond(gateway, "Is it done?", previous_response_id=first["id"])

    assert model.last.texts[3] == "[Files in the workspace: a.csv]"


@pytest.mark.parametrize("follower", ["ann", "bob"])
@pytest.mark.parametrize("read_in", ["it", "what it resent"])
def test_an_untrusted_result_counts_for_its_follower(shop, model, read_in, follower):
    gateway = shop.open(tools={"echo": {"untrusted": True}, "pay": {"after_untrusted": "deny"}})
    fields = {"user": "ann", "tools": [{"type": "function", "name": "locate"}]}
    model.will(call("echo"), say("Read.") if read_in == "it" else call("locate"))
    last = respond(gateway, transcript(1), **fields)
    if read_in != "it":
        asked = {name: value for name, value in last["output"][-1].items() if name != "id"}
        located = {"type": "function_call_output", "call_id": asked["call_id"], "output": "Here"}
        model.will(say("Read."))
        last = respond(gateway, [*transcript(1), asked, located], **fields)
    model.will(call("pay"), say("I may not."))

    answer = respond(gateway, "Pay", user=follower, previous_response_id=last["id"])

    assert (answer.text, model.last.texts.count("0"), shop.paid) == ("I may not.", 1, [])


def test_nothing_stays_of_one_whose_chain_is_deleted_as_it_runs(serve, store, model):
    gateway = serve(store=store)
    go_on = threading.Event()
    model.will(say("Noted at last.").but(until=go_on))
    body = {"model": "agent", "input": transcript(1), "stream": True}

    with gateway.http.stream("POST", "/v1/responses", json=body) as response:
        events = payloads(response.iter_lines())
        gateway.api("DELETE", f"/api/sessions/{next(events)['response']['id']}")
        go_on.set()
        assert list(events)[-1]["type"] == "response.failed"

    assert b"<opening>" not in held(gateway, store)


def test_the_dashboard_says_where_its_messages_are_until_they_are_taped(serve, model):
    gateway = serve()
    model.always(say("Noted."))
    response_id = respond(gateway, transcript(1))["id"]

    def page():
        return gateway.http.get("/dashboard/session", params={"key": DEFAULT_KEY, "id": response_id}).text

    assert f"/v1/responses/{response_id}/input_items" in page()
    respond(gateway, "More", previous_response_id=response_id)
    assert "question 1" in page()


def test_its_question_can_be_confirmed(shop, model):
    gateway = shop.open(tools={"pay": {"confirm": True}})
    model.will(call("pay"), say("Paid."))
    asking = respond(gateway, transcript(1))
    yes = {"type": "mcp_approval_response", "approval_request_id": asking["output"][-1]["id"], "approve": True}

    answer = respond(gateway, [yes], previous_response_id=asking["id"])

    assert (answer.text, shop.paid) == ("Paid.", [1])


def test_a_turn_that_fails_is_stored_only_if_it_did_something(shop, store, model):
    gateway = shop.open(store=store)
    model.will(fail(400), call("pay"), fail(400))

    post_response(gateway, transcript(1))
    assert (b"<opening>" in held(gateway, store), gateway.api("GET", "/api/sessions")["sessions"]) == (False, [])

    response_id = post_response(gateway, transcript(1)).headers["x-response-id"]
    assert input_of(gateway, response_id) == transcript(1)


def test_a_deletion_that_was_cut_short_does_not_stop_an_export(serve, store, model):
    gateway = serve(store=store)
    model.always(say("Noted."))
    kept, half_deleted = talk(gateway, 2, user="ann")
    run = gateway.run(gateway.kit.engine.responses.load(half_deleted))
    gateway.run(transcripts.release(store, run.record.transcript))

    with zipfile.ZipFile(io.BytesIO(gateway.http.get("/api/users/ann/export").content)) as archive:
        exported = b"".join(map(archive.read, archive.namelist()))

    assert (kept.encode() in exported, b"<question 1>" in exported) == (True, False)
