import json
import logging
import os
import pty
import subprocess
import sys

import pytest

from gateway.common.redaction import Secrets
from gateway.errors import ConfigError
from gateway.records import logs
from tests.support.background import eventually
from tests.support.gateways import clean_environment
from tests.support.model import call, fail, say

FORGED = 'x\n12:00:00 ERROR forged\r\x1b[2J\u2028\x85{"level": "error"}'


@pytest.fixture
def logged(capsys, monkeypatch):
    """`logged(style, level)` sets up the logs, and returns a function that gives the lines so far."""
    written = []

    def lines():
        written.append(capsys.readouterr().err)
        return "".join(written).splitlines()

    def set_up(style, level=logging.INFO):
        monkeypatch.setenv("TOOLWAY_LOG_FORMAT", style)
        monkeypatch.setattr(logging.root, "handlers", [])
        logs.set_up(Secrets(["upstream-secret"]), level)
        return lines

    yield set_up
    for name in ("toolway", "gateway", "retrieval"):
        logging.getLogger(name).setLevel(logging.NOTSET)


def test_a_request_has_one_json_line_with_its_id_and_a_probe_has_none(gateway, model, logged):
    lines = logged("json")
    model.will(say("Hello"))

    gateway.http.get("/health")
    response = gateway.post_chat(headers={"x-session-id": "s1"})

    [line] = map(json.loads, eventually(lines))
    assert line.pop("time").endswith("Z")
    assert line.pop("duration_ms") > 0
    assert line == {
        "level": "info",
        "logger": "toolway.requests",
        "message": "POST /v1/chat/completions 200",
        "status": 200,
        "key": "default",
        "model": "test-model",
        "mode": "standard",
        "session_id": "s1",
        "upstream": "main",
        "response_model": "test-model",
        "input_tokens": 10,
        "output_tokens": 5,
        "request_id": response.headers["x-request-id"],
    }


def test_debug_lines_tell_of_each_step_and_hold_no_text(gateway, model, logged):
    lines = logged("json", logging.DEBUG)
    model.will(call("calculator", expression="private"), fail(500, "private"))

    gateway.post_chat("private", model="agent", headers={"x-request-id": "mine"})

    eventually(lambda: any("POST" in line for line in lines()))
    ours = [line for line in map(json.loads, lines()) if line.get("request_id") == "mine"]
    steps = [line["message"] for line in ours if line["level"] == "debug" and line["logger"] == "toolway.requests"]
    assert steps == ["Model call", "Tool call", "Model call"]
    assert "warning" in [line["level"] for line in ours]
    assert "private" not in "".join(lines())


@pytest.mark.parametrize("style", ["json", "text"])
def test_text_cannot_forge_a_line_or_show_a_secret(gateway, model, logged, style):
    lines = logged(style)
    model.will(say("Hello"))

    gateway.post_chat(model=f"{FORGED} {'x' * 135} upstream-secret")
    eventually(lines)
    logging.getLogger("toolway").error("%s upstream-secret \ud800", FORGED, exc_info=ValueError(FORGED))

    assert len([line for line in lines() if not line.startswith("    | ")]) == 2
    assert all(line.isprintable() and "upstream-s" not in line for line in lines())
    if style == "json":
        assert json.loads(lines()[0])["model"].startswith(FORGED)


def test_a_host_program_gets_the_lines_as_ordinary_records(gateway, model, caplog):
    caplog.set_level(logging.INFO, "toolway.requests")
    model.will(say("Hello"))

    gateway.post_chat(model="upstream-secret")

    [record] = eventually(lambda: caplog.records)
    assert (record.toolway["status"], record.toolway["model"]) == (200, "[redacted]")


def test_a_terminal_gets_text():
    ours, theirs = pty.openpty()
    program = (
        "import logging, gateway.common.redaction as r, gateway.records.logs as l;"
        "l.set_up(r.Secrets()); logging.warning('Mind the gap')"
    )
    subprocess.run([sys.executable, "-c", program], stderr=theirs, env=clean_environment(NO_COLOR="1"), check=True)

    assert os.read(ours, 1000).decode().split()[1:] == ["WARNING", "Mind", "the", "gap"]
    os.close(ours)
    os.close(theirs)


def test_an_unknown_format_is_named(logged):
    with pytest.raises(ConfigError, match="TOOLWAY_LOG_FORMAT must be text or json, not 'xml'"):
        logged("xml")
