"""The loop needs only a `Model`, so it runs with no upstream and no server."""

import msgspec
import pytest

from gateway import Config, build
from gateway.config import UpstreamSettings
from gateway.core.calls import Call
from gateway.core.reply import Reply
from gateway.dialects import CHAT
from gateway.identity import Principal
from gateway.runs import Run
from gateway.runs.admission import admit
from gateway.turn.step import Step
from tests.support.gateways import user


class Replies:
    name = "in memory"

    def __init__(self, *steps):
        self.steps = list(steps)

    async def take_step(self, offer, choice, emit, *, live):
        reply, said = Reply(), self.steps.pop(0)
        if isinstance(said, Call):
            reply.whole_calls = [said]
            return Step(reply, "nowhere", [user("6*7?")])
        reply.texts["content"] = [said]
        return Step(reply, "nowhere", [user("6*7?")], held=[{"content": said}])


@pytest.mark.anyio
async def test_a_turn_runs_on_a_model_in_memory(tmp_path):
    kit = await build(Config(data_dir=tmp_path, upstreams=[UpstreamSettings(base_url="http://127.0.0.1:1/v1")]))
    body = {"model": "m", "messages": [user("6*7?")], "gateway": {"tools": ["calculator"]}}
    model = Replies(Call.read("c1", "calculator", '{"expression": "6*7"}'), "42.")
    events = []

    async def emit(event):
        events.append(event.kind)

    turn = await admit(kit.engine, Principal(), CHAT.read_request(msgspec.json.encode(body), {}))
    finished = await Run(kit.engine, turn).auto(emit, model)
    await kit.close()

    assert events == ["tool_call", "tool_result", "output"]
    assert (finished.message["content"], finished.report.tool_results[0].result.data) == ("42.", 42)
