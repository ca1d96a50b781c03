"""Stored formats. The files in tests/fixtures/format-1 are never written again: every release must open them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gateway.errors import ConfigError
from tests.support.gateways import function, result, user
from tests.support.model import say

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def database(tmp_path):
    (tmp_path / ".toolway").mkdir()
    return Path(shutil.copy(FIXTURES / "sessions.db", tmp_path / ".toolway"))


@pytest.fixture
def filled_redis(redis_url, shared_redis):
    """Each line of the file is the command that makes one key."""
    for line in (FIXTURES / "redis.jsonl").read_text().splitlines():
        shared_redis.client.execute_command(*json.loads(line))
    return redis_url


@pytest.mark.parametrize("source", ["database", "redis", "export"])
def test_sessions_of_format_1_carry_on(serve, model, request, source):
    if source == "database":
        request.getfixturevalue("database")
    gateway = serve(redis_url=request.getfixturevalue("filled_redis") if source == "redis" else None)
    if source == "export":
        gateway.api("POST", "/api/session-imports", content=(FIXTURES / "sessions.jsonl").read_bytes())
    model.always(say("Fine."))
    holder = gateway.using((FIXTURES / "token").read_text().strip())
    entries = holder.entries("trip")

    holder.chat([result(entries[-1]["shown"]["tool_calls"][0]["id"], "Oslo")])

    assert model.last.texts == ["Be brief.", "6*7?", None, "42", "It is 42.", "我在哪里?", None, "2", "Oslo"]
    assert model.last.tool_names == ["calculator"]
    assert {each["kind"] for each in entries} == {"message", "system", "call"}
    assert [each["kind"] for each in gateway.entries("long")].count("summary") == 1
    assert gateway.post_chat(gateway={"session_id": "deleted"}).status_code == 410


def test_a_stored_reply_and_hidden_steps_outlast_an_upgrade(serve, model, filled_redis):
    gateway, handed_over = serve(redis_url=filled_redis), json.loads((FIXTURES / "handed-over.json").read_text())
    model.will(say("In Oslo."))

    repeat = gateway.post_chat("Pay", model="agent", headers={"idempotency-key": "k1"})
    answered = [user("Where?"), handed_over, result(handed_over["tool_calls"][0]["id"], "Oslo")]
    gateway.chat(answered, mode="auto", tools=[function("locate")])

    assert repeat.json()["choices"][0]["message"]["content"] == "Once."
    assert model.last.texts == ["Where?", None, "42", "Oslo"]


def test_a_newer_database_is_refused_and_left_untouched(serve, database):
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA user_version = 4")
    before = database.read_bytes()

    with pytest.raises(ConfigError, match="format version 4"):
        serve()

    assert database.read_bytes() == before


def test_a_file_that_is_no_database_is_refused_and_left_untouched(serve, database):
    database.write_text("Somebody's notes. " * 100)

    with pytest.raises(ConfigError, match=r"sessions\.db cannot be opened"):
        serve()

    assert database.read_text() == "Somebody's notes. " * 100


def test_newer_data_in_redis_is_refused_and_left_untouched(serve, redis_url, shared_redis):
    shared_redis.client.set("toolway:format", 4)

    with pytest.raises(ConfigError, match="format version 4"):
        serve(redis_url=redis_url)

    assert (shared_redis.client.keys(), shared_redis.client.get("toolway:format")) == ([b"toolway:format"], b"4")


def test_newer_data_is_refused_even_if_redis_was_down_at_the_start(serve, own_redis):
    own_redis.client.set("toolway:format", 4)
    own_redis.stop()
    gateway = serve(redis_url=own_redis.url)
    own_redis.start()

    refused = gateway.http.post("/api/sessions")

    assert (refused.status_code, "format version 4" in refused.text) == (503, True)
    assert own_redis.client.keys() == [b"toolway:format"]
