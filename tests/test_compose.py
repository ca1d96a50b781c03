"""compose.yaml, read as data. No Docker engine runs it here."""

import re

import yaml

from tests.support.needs import ROOT


def test_with_no_variable_set_only_the_gateway_is_published_and_only_on_loopback():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]

    published = [(name, port) for name, service in services.items() for port in service.get("ports", ())]

    defaults = [(name, re.sub(r"\$\{\w+:-(.*?)\}", r"\1", port)) for name, port in published]
    assert defaults == [("gateway", "127.0.0.1:8000:8000")]
