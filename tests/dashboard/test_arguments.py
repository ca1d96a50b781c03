"""How the Approvals page lays out a call's arguments."""

import pytest
from bs4 import BeautifulSoup

from gateway import Tool
from tests.support.background import eventually
from tests.support.model import call

pytestmark = pytest.mark.slow


class Act(Tool):
    name = "act"
    approval = True

    async def execute(self, **arguments):
        return "Done"


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ({"id": 12345678901234567890123}, [['{\n  "id": 12345678901234567890123\n}']]),
        ({"code": "if x:\n\tpay('<b>')", "n": "1"}, [["code", "if x:\n\tpay('<b>')"], ["n", '"1"']]),
        ({"body": {"to": ["a"], "notes": ["a\nb"]}}, [["body.to", '[\n  "a"\n]'], ["body.notes.0", "a\nb"]]),
        ({"co\u200bde": "# a\rpay()\n\u202e\x1b貘"}, [[r"co\u200bde", "# a\\rpay()\n\\u202e\\x1b貘"]]),
        ({"to": "a\x7f\x85\u2028\u200bb"}, [['{\n  "to": "a\\x7f\\x85\\u2028\\u200bb"\n}']]),
    ],
)
def test_arguments_keep_their_digits_and_lines_and_hide_nothing(serve, model, arguments, parts):
    gateway = serve(Act())
    model.will(call("act", arguments))
    gateway.api("POST", "/v1/responses", {"model": "agent", "input": "Act", "background": True})
    eventually(gateway.approvals)

    shown = BeautifulSoup(gateway.http.get("/dashboard/approvals").text, "lxml").select(".parts > div")

    assert [[each.text for each in part.select("code, pre")] for part in shown] == parts
