import json
import subprocess
import sys

from tests.support.gateways import clean_environment
from tests.support.model import call, say

BY_REGION = "SELECT region, sum(revenue) AS revenue FROM data GROUP BY 1 ORDER BY 2 DESC"


def test_the_report_is_written_from_the_tables_figures(checkout, provider, model):
    model.will(
        say("First the figures.") + call("data_analysis", path="sales.csv", sql=BY_REGION),
        lambda asked: say(
            "# Sales\n{region} leads, with {revenue:,.0f}.".format(**json.loads(asked.texts[-1])["rows"][0])
        ),
    )
    command = [sys.executable, "examples/sales_report/report.py", "examples/sales_report/sales.csv"]

    report = subprocess.check_output(command, cwd=checkout, env=clean_environment(**provider), text=True)

    assert report == "# Sales\nNorth leads, with 1,785.\n"
    assert model.last.tool_names == ["calculator", "data_analysis"]
