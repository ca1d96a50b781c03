import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import openai
import pytest

from gateway import ConfigError
from tests.support.background import eventually
from tests.support.model import call, say
from tests.support.runs import ended, start, waiting_for

SECRET = "whsec_c2lnbmluZy1zZWNyZXQtZm9yLXRlc3Rz"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("retry-after", self.server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/hook"
        server.retry_after = "0"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_sdk_verifies_the_events(shop, model, receiver):
    gateway = shop.open(tools={"pay": {"approval": True}}, webhooks=[{"url": receiver.url, "secret": SECRET}])
    model.will(call("pay"), say("Paid."))
    response = start(gateway)
    [approval] = waiting_for(gateway, response)
    eventually(lambda: receiver.posts)
    gateway.approve(approval)
    eventually(lambda: len(receiver.posts) == 2)

    asked, done = receiver.posts
    gateway.openai.webhooks.verify_signature(*asked, secret=SECRET)
    event = gateway.openai.webhooks.unwrap(*done, secret=SECRET)

    assert (json.loads(asked[0])["type"], json.loads(asked[0])["data"]) == ("approval.required", approval)
    assert (event.type, event.data.id) == ("response.completed", response.id)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        gateway.openai.webhooks.unwrap(*done, secret="whsec_b3RoZXI=")


def test_an_event_is_sent_again_even_after_a_restart(serve, model, receiver, caplog):
    receiver.statuses = [503]
    settings = {"webhooks": [{"url": receiver.url, "secret": SECRET}]}
    first = serve(**settings)
    model.will(say("Done."))
    ended(first, start(first))
    eventually(lambda: "answered 503" in caplog.text)
    first.stop()

    serve(**settings)
    eventually(lambda: len(receiver.posts) >= 2)

    assert len({(body, headers["webhook-id"]) for body, headers in receiver.posts}) == 1
    assert receiver.url not in caplog.text


@pytest.mark.slow
def test_a_replica_that_does_not_know_a_receiver_yet_leaves_its_event_to_others(serve, model, receiver, caplog):
    receiver.statuses = [503]
    with_the_receiver = {"webhooks": [{"url": receiver.url, "secret": SECRET}]}
    first = serve(**with_the_receiver)
    model.will(say("Done."))
    ended(first, start(first))
    eventually(lambda: "answered 503" in caplog.text)
    first.stop()
    older = serve(webhooks=[{"url": receiver.url + "-older", "secret": SECRET}])
    eventually(lambda: "is not in this replica's configuration" in caplog.text)
    older.stop()

    serve(**with_the_receiver)

    eventually(lambda: len(receiver.posts) == 2, 15)


@pytest.mark.parametrize(("status", "logged"), [(410, "That was the last try"), (429, "again in 600 s")])
def test_a_receiver_says_when_to_try_again(serve, model, receiver, caplog, status, logged):
    receiver.statuses = [status]
    receiver.retry_after = "600"
    gateway = serve(webhooks=[{"url": receiver.url, "secret": SECRET}])
    model.will(say("Done."))

    ended(gateway, start(gateway))

    eventually(lambda: logged in caplog.text)
    assert len(receiver.posts) == 1


@pytest.fixture
def clock(monkeypatch):
    """The time of day is `clock.ahead` seconds fast."""
    clock = SimpleNamespace(ahead=0)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + clock.ahead)
    return clock


@pytest.mark.slow
def test_a_clock_that_is_fast_for_a_moment_does_not_put_a_retry_off(serve, model, receiver, caplog, clock):
    receiver.statuses = [503]
    gateway = serve(webhooks=[{"url": receiver.url, "secret": SECRET}])
    model.will(say("Done."))

    clock.ahead = 3600
    start(gateway)
    eventually(lambda: "answered 503" in caplog.text)
    clock.ahead = 0

    eventually(lambda: len(receiver.posts) == 2, 10)


@pytest.mark.slow
def test_nor_does_it_delete_a_response(serve, model, receiver, clock):
    gateway = serve(webhooks=[{"url": receiver.url, "secret": SECRET}], sessions={"ttl": 600})
    model.will(say("Kept."), say("Done."))
    response = ended(gateway, start(gateway))
    eventually(lambda: receiver.posts)

    clock.ahead = 3600
    receiver.statuses = [503, 503]
    start(gateway)
    eventually(lambda: len(receiver.posts) == 3)  # a retry shows that the queue has been read
    clock.ahead = 0

    assert gateway.openai.responses.retrieve(response.id).output_text == "Kept."


def test_a_secret_that_is_not_base64_is_refused_without_showing_it(serve):
    with pytest.raises(ConfigError, match="not base64") as refusal:
        serve(webhooks=[{"url": "http://127.0.0.1:1/", "secret": "whsec_not base64 at all"}])
    assert "at all" not in str(refusal.value)
