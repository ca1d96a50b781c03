import json
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from tests.support.gateways import OwnProcess, clean_environment
from tests.support.model import call, say
from tests.support.redis_servers import free_ports

pytestmark = pytest.mark.slow

BY_MONTH = "SELECT month, sum(price) AS euros FROM data GROUP BY 1 ORDER BY 1"


def repeat_the_result(request):
    return say(request.texts[-1])


def test_two_customers_see_their_own_orders_and_confirm_refunds_of_which_a_large_one_waits_for_the_manager(
    checkout, provider, model
):
    model.strict = False
    model.will(
        call("shop__exportOrders"), call("data_analysis", path="orders.csv", sql=BY_MONTH, chart={}), say("Here.")
    )
    model.will(call("shop__getOrder", order_id="A1"), repeat_the_result)
    model.will(call("shop__refundOrder", order_id="A1", body={"amount": 35, "reason": "Leaks"}), repeat_the_result)
    model.will(call("shop__refundOrder", order_id="B1", body={"amount": 450, "reason": "Broken"}), repeat_the_result)
    [port] = free_ports(1)

    with ExitStack() as stack:
        shop = stack.enter_context(
            subprocess.Popen([sys.executable, "examples/shop_api/shop.py", str(port)], cwd=checkout)
        )
        stack.callback(shop.kill)
        variables = provider | {"SHOP_URL": f"http://127.0.0.1:{port}"}
        gateway = OwnProcess(checkout, ["--config", "examples/shop_api/toolway.yaml"], variables)
        stack.callback(gateway.stop)
        app = subprocess.run(
            [sys.executable, "examples/shop_api/app.py", gateway.url],
            cwd=checkout,
            env=clean_environment(),
            input="yes\nyes\ny\n",
            capture_output=True,
            text=True,
        )
        assert app.returncode == 0, app.stderr
        chart = httpx.get(re.search(r"chart\.png: (\S+)", app.stdout)[1], trust_env=False)

    drawn = json.loads(model.requests[2].texts[-2].splitlines()[0])
    assert [row["euros"] for row in drawn["rows"]] == [35, 107, 45]
    assert (chart.headers["content-type"], chart.content[:4]) == ("image/png", b"\x89PNG")
    assert "You have no order A1." in app.stdout
    assert (app.stdout.count("Please confirm"), app.stdout.count("Approve ")) == (2, 1)
    assert '"refunded":35.0' in app.stdout
    assert '"refunded":450.0' in app.stdout
    assert b"tell me at [e-mail address]" in model.requests[5].raw
    assert not any(b"ann@" in request.raw for request in model.requests)
    assert not any(b"token-of-" in request.raw for request in model.requests)
