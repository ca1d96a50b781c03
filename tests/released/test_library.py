"""A program that follows the manual of a release keeps working."""

from gateway import Store
from tests.support.model import say


def test_a_store_of_ones_own_needs_no_new_method():
    assert Store.__abstractmethods__ == {"get", "scan", "commit", "due"}


def test_a_kit_has_the_parts_that_the_manual_named(gateway, model):
    parts = "agent sessions store cache registry plugins models approvals knowledge app"
    model.will(say("Kettles"))

    title, usage = gateway.run(
        gateway.kit.models.complete([{"role": "user", "content": "Name it."}], timeout=9, seed=1)
    )

    assert [name for name in parts.split() if not hasattr(gateway.kit, name)] == []
    assert (title, usage["total_tokens"], model.last["seed"]) == ("Kettles", 15, 1)
