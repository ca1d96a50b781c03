"""SIGHUP reloads the keys and the upstreams."""

import signal

from tests.support.background import eventually
from tests.support.gateways import write_config
from tests.support.model import call, say

OPS = {"name": "ops", "key": "ops-secret-for-tests", "admin": True}
WEB = {"name": "web", "key": "web-secret-for-tests"}

REVOKE_WHILE_LOADING = """
import os, pathlib, signal
from gateway import tool

@tool()
def nothing() -> None: ...

pathlib.Path("toolway.yaml").write_text("keys: [{name: ops, key: ops-secret-for-tests}]")
os.kill(os.getpid(), signal.SIGHUP)
"""


def statuses(gateway, *keys):
    return [gateway.using(key).http.get("/api/tools").status_code for key in keys]


def test_keys_are_revoked_with_their_tokens_and_a_bad_file_opens_nothing(spawn, model, tmp_path):
    gateway = spawn(keys=[WEB, OPS])
    token = gateway.create_session("s1")["token"]

    def reload(**config):
        write_config(tmp_path, model, config)
        before = gateway.log.count("eloaded")
        gateway.process.send_signal(signal.SIGHUP)
        return eventually(lambda: gateway.log.count("eloaded") > before)

    reload(keys=[WEB | {"admn": True}])
    assert "keys[0].admn is not a known field" in gateway.log
    assert statuses(gateway, "web-secret-for-tests", token, "ops-secret-for-tests") == [200, 200, 200]

    reload(keys=[WEB | {"key": "abc"}])
    assert "the key named 'web' has fewer than 16 characters" in gateway.log
    assert statuses(gateway, WEB["key"], "abc") == [200, 401]

    reload(keys=[WEB | {"tools": ["file_write"]}, OPS])
    assert [each["name"] for each in gateway.using(token).api("GET", "/api/tools")["tools"]] == ["file_write"]

    model.will(lambda _: reload(keys=[OPS]) and call("file_write", path="late", content="x"))
    assert gateway.using(token).post_chat(model="agent").status_code == 401
    assert not list(tmp_path.rglob("late"))
    assert statuses(gateway, "web-secret-for-tests", token, "ops-secret-for-tests") == [401, 401, 200]

    reload(keys=[WEB | {"key": "new-secret-for-tests"}])
    assert statuses(gateway, "web-secret-for-tests", token, "new-secret-for-tests") == [401, 401, 200]
    assert gateway.using("new-secret-for-tests").entries("s1")

    reload()
    assert statuses(gateway, None, "none", "new-secret-for-tests") == [401, 401, 401]
    assert "-secret" not in gateway.log


def test_a_signal_during_start_up_is_not_lost(spawn, tmp_path):
    (tmp_path / "slow.py").write_text(REVOKE_WHILE_LOADING)

    gateway = spawn(keys=[WEB, OPS], plugins=["slow.py"])

    assert statuses(gateway, "web-secret-for-tests", "ops-secret-for-tests") == [401, 200]


def test_a_providers_new_key_is_used_while_a_running_turn_finishes(spawn, model, tmp_path):
    gateway = spawn()

    def rotate(_):
        write_config(tmp_path, model, {"upstream": {"api_key": "rotated-secret"}})
        gateway.process.send_signal(signal.SIGHUP)
        eventually(lambda: "Reloaded the upstreams" in gateway.log)
        return say("Before.")

    model.will(rotate, say("After."))

    assert [gateway.chat("Hi").text for _ in range(2)] == ["Before.", "After."]
    assert [each.headers["authorization"] for each in model.requests] == [
        "Bearer upstream-secret",
        "Bearer rotated-secret",
    ]
