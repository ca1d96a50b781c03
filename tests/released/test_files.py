"""In format 2, all of a key's requests that had no session and no user worked in one folder."""

import hashlib

import pytest

from tests.released.test_format_2 import response
from tests.support.gateways import function, result, user
from tests.support.model import call, say
from tests.support.runs import ended, start, tool_results, waiting_for

READ = call("file_read", path="old.txt")


@pytest.fixture
def old_file(upgrade, tmp_path):
    """Where that release's `file_write` put it."""
    folder = tmp_path / ".toolway/workspaces/callers" / hashlib.sha256(b'["ops",null]').hexdigest()[:32]
    folder.mkdir()
    (folder / "old.txt").write_text("From before.")


@pytest.fixture
def gateway(old_file, upgrade):
    return upgrade()


def found_it(model):
    return "From before." in tool_results(model.last)[-1]


def test_an_unfinished_run_keeps_its_files(old_file, upgrade, night, sample):
    night.will(READ)
    gateway = upgrade()

    ended(gateway, response(gateway, sample.facts["interrupted"]))

    assert found_it(night)


@pytest.mark.parametrize("name", ["second", "finished"])
def test_a_chain_keeps_its_files(gateway, model, sample, name):
    latest = sample.facts[name]["id"]

    for background in (False, True, False):
        model.will(READ, say("Read."))
        made = gateway.openai.responses.create(
            model="agent", input="Read it", previous_response_id=latest, background=background
        )
        latest = ended(gateway, made).id
        assert found_it(model)


def test_a_chain_keeps_its_files_past_a_response_with_no_tools(gateway, model, sample):
    create = gateway.openai.responses.create
    model.will(say("Hello."), READ, say("Read."))

    plain = create(model="test-model", input="Hi", previous_response_id=sample.facts["second"]["id"])
    create(model="agent", input="Read it", previous_response_id=plain.id)

    assert found_it(model)


def test_a_turn_that_waited_for_its_clients_tool_keeps_its_files(gateway, model, sample):
    handed_over = sample.facts["handed_over"]
    model.will(READ, say("Read."))

    answered = [user("Where?"), handed_over, result(handed_over["tool_calls"][0]["id"], "Oslo")]
    gateway.chat(answered, mode="auto", tools=[function("locate")])

    assert found_it(model)


def test_a_new_request_does_not_reach_them(gateway, model, sample):
    for fields in ({}, {"store": False}, {"previous_response_id": sample.facts["second"]["id"], "user": "bob"}):
        model.will(READ, say("It is missing."))
        gateway.openai.responses.create(model="agent", input="Read it", **fields)
        assert "does not exist" in tool_results(model.last)[-1]


def test_a_chain_that_had_no_files_stays_in_its_own_place(upgrade, model, sample):
    gateway = upgrade()
    model.will(call("file_write", path="new.txt", content="Mine."), call("refund", amount=1))
    run = start(gateway, previous_response_id=sample.facts["second"]["id"])
    [approval] = waiting_for(gateway, run)
    model.will(call("file_list"), say("Listed."))

    gateway.call_tool("file_write", {"path": "keys.txt", "content": "The key's."})
    gateway.approve(approval)

    ended(gateway, run)
    listing = tool_results(model.last)[-1]
    assert ("new.txt" in listing, "keys.txt" in listing) == (True, False)
