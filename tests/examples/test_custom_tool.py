from contextlib import closing

from tests.cli.terminals import Tty
from tests.support.model import call, say


def test_the_hooks_hide_addresses_and_stop_a_large_refund_before_anybody_is_asked(checkout, provider, model):
    model.will(call("find_order", order="A1"), call("refund", order="A1", amount=35), say("It is on its way."))
    model.will(call("refund", order="B2", amount=450), say("I will call a manager."))
    command = ["chat", "--config", "examples/custom_tool/toolway.yaml", "--model", "support"]

    with closing(Tty(*command, cwd=checkout, env=provider)) as chat:
        chat.enter("Refund A1")
        chat.wait_for("Run it?")
        chat.press("y\r")
        chat.enter("Refund B2")
        chat.wait_for("I will call a manager.")
        assert chat.text.count("Run it?") == 1

    found, refunded, refused = (each["content"] for each in model.last["messages"] if each["role"] == "tool")
    assert found == '{"item":"Kettle","price":35,"email":"(hidden)"}'
    assert "Refunded 35.00 for the Kettle." in refunded
    assert "You may refund up to 100." in refused
