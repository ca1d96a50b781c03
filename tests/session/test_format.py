"""Stored formats. The files in tests/fixtures/format-1 are never written again: every release must open them."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gateway.errors import ConfigError
from tests.support.gateways import result
from tests.support.model import say

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def database(tmp_path):
    (tmp_path / ".toolway").mkdir()
    return Path(shutil.copy(FIXTURES / "sessions.db", tmp_path / ".toolway"))


@pytest.mark.parametrize("source", ["database", "export"])
def test_sessions_of_format_1_carry_on(serve, model, request, source):
    if source == "database":
        request.getfixturevalue("database")
    gateway = serve()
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


def test_a_newer_database_is_refused_and_left_untouched(serve, database):
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA user_version = 2")
    before = database.read_bytes()

    with pytest.raises(ConfigError, match="format version 2"):
        serve()

    assert database.read_bytes() == before


def test_a_file_that_is_no_database_is_refused_and_left_untouched(serve, database):
    database.write_text("Somebody's notes. " * 100)

    with pytest.raises(ConfigError, match=r"sessions\.db cannot be opened"):
        serve()

    assert database.read_text() == "Somebody's notes. " * 100


def test_newer_data_in_redis_is_refused_and_left_untouched(serve, redis_url, shared_redis):
    shared_redis.client.set("toolway:format", 2)

    with pytest.raises(ConfigError, match="format version 2"):
        serve(redis_url=redis_url)

    assert (shared_redis.client.keys(), shared_redis.client.get("toolway:format")) == ([b"toolway:format"], b"2")


def test_newer_data_is_refused_even_if_redis_was_down_at_the_start(serve, own_redis):
    own_redis.client.set("toolway:format", 2)
    own_redis.stop()
    gateway = serve(redis_url=own_redis.url)
    own_redis.start()

    refused = gateway.http.post("/api/sessions")

    assert (refused.status_code, "format version 2" in refused.text) == (503, True)
    assert own_redis.client.keys() == [b"toolway:format"]
