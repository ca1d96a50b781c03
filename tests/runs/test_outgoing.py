"""A reply on its way to the client."""

import pytest

from gateway import tool
from tests.support.model import Answer, call, say
from tests.support.wire import respond, send_message

pytestmark = pytest.mark.slow


def test_heavy_results_are_in_their_places_in_the_reply_of_every_api(serve, model, streamed):
    def rows(size: int):
        return {"text": 'é"' * size, "size": size}

    gateway = serve(tool(rows, side_effects=False))
    sizes = [600_000, 3, 700_000]
    for send in (respond, send_message, None):
        model.will(sum((call("rows", size=size) for size in sizes), Answer()), say("Done."))
        if send is None:
            report = gateway.chat("Go", model="agent", stream=streamed).gateway
        elif send is send_message and streamed:
            report = send(gateway, stream=True).events[-2]["gateway"]
        else:
            report = send(gateway, stream=streamed)["gateway"]

        assert [each["result"]["data"] for each in report["tool_results"]] == list(map(rows, sizes))
