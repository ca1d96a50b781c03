"""Clients that leave or read slowly, a gateway that is full, and one that is told to stop."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from gateway import tool
from tests.support.apis import every_api, in_chat
from tests.support.background import eventually
from tests.support.gateways import payloads, user
from tests.support.model import Raw, call, chunk, event, say

api = every_api()

MODES = pytest.mark.parametrize("mode", ["standard", "auto"])


@contextmanager
def asking(gateway, /, **fields):
    """A client that sends a request, reads nothing, and hangs up at the end of the `with`."""
    body = json.dumps({"model": "test-model", "messages": [user("Go")]} | fields).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as connection:
        connection.sendall(head + body)
        yield


@MODES
def test_leaving_stops_the_upstream_request_and_stores_nothing(gateway, model, streamed, mode):
    model.will(say("One moment.").but(until=threading.Event()), say("Hello."))

    with asking(gateway, stream=streamed, gateway={"mode": mode, "session_id": "s"}):
        eventually(lambda: model.requests)

    eventually(lambda: model.last.abandoned)
    gateway.chat("Again", session="s", mode=mode)
    assert model.last.texts == ["Again"]


def test_leaving_cancels_tools_and_the_tape_stays_legal(shop, model, streamed):
    gateway = shop.open()
    model.will(call("pay") + call("wait"), say("Hello."))

    with asking(gateway, stream=streamed, gateway={"mode": "auto", "session_id": "s", "format": "text"}):
        eventually(lambda: shop.waiting.is_set() and shop.paid)

    gateway.chat("Well?", session="s", mode="auto")
    assert model.last.roles == ["user", "assistant", "tool", "tool", "assistant", "user"]
    assert (model.last.texts[2], shop.cancelled) == ("paid 1", ["wait"])
    assert "interrupted" in model.last.texts[3]


def test_a_tool_that_cannot_be_cancelled_finishes_and_its_result_is_kept(shop, model):
    @tool(cancellable=False)
    async def commit() -> str:
        while not shop.cancelled:  # noqa: ASYNC110 - it is a plain list
            await asyncio.sleep(0.005)
        return "committed"

    gateway = shop.open(commit)
    model.will(call("commit") + call("wait"), say("Hello."))

    with asking(gateway, gateway={"mode": "auto", "session_id": "s"}):
        eventually(shop.waiting.is_set)

    gateway.chat("Well?", session="s", mode="auto")
    assert model.last.texts[2] == "committed"


@in_chat
@MODES
def test_a_slow_reader_slows_the_upstream(gateway, model, mode):
    piece, sent = event(chunk({"content": "x" * 50_000})), []

    def endless():
        while True:
            sent.append(len(piece))
            yield piece

    def stalled():
        before = len(sent)
        time.sleep(0.3)
        return len(sent) == before > 0

    model.will(Raw(endless(), headers={"content-type": "text/event-stream"}))

    with asking(gateway, stream=True, gateway={"mode": mode}):
        eventually(stalled)
        assert sum(sent) < 40_000_000  # what the kernel's buffers of two connections can hold
        assert not model.last.abandoned

    eventually(lambda: model.last.abandoned and not gateway.kit.gate)


@pytest.mark.parametrize(("mode", "streamed"), [("standard", False), ("auto", False), ("auto", True)])
def test_a_reply_that_must_be_held_is_bounded(serve, model, mode, streamed):
    model.will(say("x" * 5000))

    response = serve(limits={"reply_bytes": 2000}).post_chat(stream=streamed, gateway={"mode": mode})

    assert "limits.reply_bytes" in response.text


def test_past_the_limit_of_turns_a_request_gets_503_and_later_ones_get_in(serve, model):
    gateway, go_on = serve(limits={"concurrent_turns": 2}), threading.Event()
    model.always(say("Hello there.").but(until=go_on))

    with gateway.open_stream(), gateway.open_stream(model="agent"):
        refused = gateway.post_chat()
        assert gateway.http.get("/health").status_code == 200
    eventually(lambda: not gateway.kit.gate)
    go_on.set()

    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "limits.concurrent_turns" in refused.json()["error"]["message"]
    assert gateway.post_chat().status_code == 200


CLOSING = """
from pathlib import Path
from gateway import Tool

class Door(Tool):
    name = "door"
    async def execute(self): ...
    async def close(self): Path("closed").touch()
"""


def test_sigterm_fails_ready_lets_running_turns_finish_and_closes_everything(spawn, model, tmp_path):
    (tmp_path / "door.py").write_text(CLOSING)
    gateway, go_on = spawn(plugins=["door.py"], limits={"shutdown_seconds": 200}), threading.Event()
    model.will(call("door").but(until=go_on), say("Done."))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(gateway.chat, "Go", model="agent", session="s")
        eventually(lambda: model.requests)
        gateway.process.terminate()
        eventually(lambda: gateway.http.get("/ready").status_code == 503)
        late = gateway.post_chat()
        go_on.set()

    assert (running.result().text, late.status_code, late.json()["error"]["code"]) == ("Done.", 503, "shutting_down")
    assert (gateway.process.wait(60), (tmp_path / "closed").exists()) == (0, True)
    assert "Traceback" not in gateway.log
    assert "Unclosed" not in gateway.log


def test_past_the_grace_period_turns_are_ended_and_their_clients_are_told(spawn, model):
    gateway, never = spawn(limits={"shutdown_seconds": 0.1}), threading.Event()
    model.will(call("file_write", path="a", content="A"))
    model.always(say("Not yet.").but(until=never))

    with ThreadPoolExecutor(3) as pool:
        after_effect = pool.submit(gateway.post_chat, model="agent")
        eventually(lambda: len(model.requests) == 2)
        plain = pool.submit(gateway.post_chat)
        with gateway.open_stream() as response:
            eventually(lambda: len(model.requests) == 4)
            gateway.process.terminate()
            *_, last = payloads(response.iter_lines())

    assert (after_effect.result().status_code, plain.result().status_code) == (424, 503)
    assert (last["error"]["code"], gateway.process.wait(60)) == ("shutting_down", 0)
