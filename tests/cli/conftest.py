import pytest

from tests.cli.terminals import SHOP, Tty
from tests.support.gateways import write_config


@pytest.fixture
def project(tmp_path, model):
    """`project(**toolway_yaml)` is a folder with a configuration, and the tools `refund`, `echo` and `wait`."""

    def write(**settings):
        (tmp_path / "shop.py").write_text(SHOP)
        return write_config(tmp_path, model, {"plugins": ["shop.py"]} | settings).parent

    return write


@pytest.fixture
def tty():
    started = []

    def start(*arguments, cwd):
        started.append(Tty(*arguments, cwd=cwd))
        return started[-1]

    yield start
    for each in started:
        each.close()
