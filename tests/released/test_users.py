"""What format 2 stored of a user, and the ledger of format 1, can be erased."""

import gzip
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.released.conftest import SAMPLES
from tests.support import needs
from tests.support.postgres import postgres, postgres_url  # noqa: F401
from tests.support.traces import traces

pytestmark = pytest.mark.slow


def test_a_user_of_an_earlier_release_is_erased(upgrade, store, sample, request, tmp_path):
    ledger = {"days": 36500}
    redis = None
    if store == "redis":
        redis = request.getfixturevalue("shared_redis").client
        ledger["url"] = request.getfixturevalue("postgres_url")
        dump = gzip.decompress((SAMPLES / "ledger.sql.gz").read_bytes())
        subprocess.run([needs.program("psql"), "-q", "-v", "ON_ERROR_STOP=1", ledger["url"]], input=dump, check=True)
    gateway = upgrade(ledger=ledger)
    hers = ["我在哪里", "Oslo, then Bergen.", "Ann's own.", '"ann"', "/users/ann/"]

    def found():
        return [text for text in hers if traces(text, tmp_path / ".toolway", redis, ledger.get("url"))]

    def spent(user):
        rows = gateway.api("GET", "/api/usage?group_by=user&since=2020-01-01")["rows"]
        return [row["usd"] for row in rows if row["user"] == user]

    assert gateway.api("GET", "/api/users")["users"] == [{"user": "ann", "key": "ops"}]
    assert [each["session_id"] for each in gateway.api("GET", "/api/sessions?user=ann")["sessions"]] == ["trip"]
    assert spent("ann") == [0.04]
    assert len(found()) >= 4

    pseudonym = gateway.api("DELETE", "/api/users/ann")["pseudonym"]

    assert found() == []
    assert (spent("ann"), spent(pseudonym)) == ([], [0.04])
    assert gateway.api("GET", "/api/users/ann/credentials") == {"credentials": []}
    assert gateway.using(sample.facts["token"]).post_chat().status_code == 401
    assert gateway.entries("edited")


@pytest.mark.parametrize("store", ["sqlite"])
def test_the_ledger_tells_who_wrote_to_a_session_with_no_user(upgrade, tmp_path):
    """The sample's requests there named nobody, so its ledger is given names as that release wrote them."""
    with closing(sqlite3.connect(tmp_path / ".toolway/ledger.db")) as db, db:
        edited = db.execute("SELECT position FROM requests WHERE session_id = 'edited' ORDER BY 1").fetchall()
        [large] = db.execute("SELECT position FROM requests WHERE session_id = 'large'").fetchall()
        for (position,), user in zip([*edited, large], ["bob", "cy", "bob", "cy"], strict=True):
            sql = "UPDATE requests SET user_id = ?1, record = json_set(record, '$.user', ?1) WHERE position = ?2"
            db.execute(sql, [user, position])
    gateway = upgrade()

    gateway.api("DELETE", "/api/users/cy")

    assert gateway.http.get("/api/sessions/large").status_code == 404
    said = [each["message"]["content"] for each in gateway.entries("edited") if "message" in each]
    assert said == ["Colour?", "Red.", "[erased]", "[erased]", "Pet?", "Dogs."]


@pytest.mark.parametrize("store", ["sqlite"])
def test_the_ledger_tells_whose_a_chain_of_responses_is(upgrade, sample, tmp_path):
    with closing(sqlite3.connect(tmp_path / ".toolway/ledger.db")) as db, db:
        sql = "SELECT position FROM requests WHERE json_extract(record, '$.route') LIKE 'POST %/responses' ORDER BY 1"
        with_the_photo = db.execute(sql).fetchall()[4]
        sql = "UPDATE requests SET user_id = 'cy', record = json_set(record, '$.user', 'cy') WHERE position = ?"
        db.execute(sql, with_the_photo)
    gateway = upgrade()

    gateway.api("DELETE", "/api/users/cy")

    ids = [sample.facts["photo"], sample.facts["first"]["id"], sample.facts["finished"]["id"]]
    assert [gateway.http.get(f"/v1/responses/{each}").status_code for each in ids] == [404, 200, 200]
