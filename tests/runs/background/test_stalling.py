"""A replica that is taken for dead, and is not."""

import shutil
import signal
import threading
from pathlib import Path

import pytest

from tests.support.background import eventually
from tests.support.model import call, say
from tests.support.runs import events_of, start

pytestmark = pytest.mark.slow


def test_a_paused_replica_that_wakes_repeats_nothing(spawn, serve, model, tmp_path, redis_url):
    shutil.copy(Path(__file__).with_name("doomed.py"), tmp_path)
    settings, go_on = {"plugins": ["doomed.py"], "redis_url": redis_url}, threading.Event()
    sleeper = spawn(**settings)
    model.will((say("Paying now.") + call("pay")).but(until=go_on), call("pay"), say("Paid."))
    response = start(sleeper, session="s")
    eventually(lambda: sleeper.openai.responses.retrieve(response.id).output)

    sleeper.process.send_signal(signal.SIGSTOP)
    try:
        go_on.set()
        other = serve(**settings)
        events, tape = events_of(other, response), other.entries("s")
    finally:
        sleeper.process.send_signal(signal.SIGCONT)
    eventually(lambda: "RUN /v1/responses" in sleeper.log)

    assert (events[-1]["type"], (tmp_path / "paid").read_text().split()) == ("response.completed", ["call_2"])
    assert (events_of(sleeper, response), sleeper.entries("s")) == (events, tape)
