import gc
import signal
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.support.gateways import InProcess, OwnProcess, first_key, write_config
from tests.support.model import ScriptedModel

pytest_plugins = ["tests.support.issuer", "tests.support.redis_servers", "tests.support.shop"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def anyio_backend():
    """Async tests are marked `anyio`, and run on asyncio."""
    return "asyncio"


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """As `toolway serve` has it. With torch and the SDKs loaded, a full collection would stop the gateways in this
    process for longer than they wait for Redis."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def new_model():
    """Starts scripted upstreams. A request that one had to refuse fails the test."""
    started = []

    def start(**options):
        started.append(ScriptedModel(**options))
        return started[-1]

    yield start
    for each in started:
        each.close()
    assert [fault for each in started for fault in each.faults] == []


@pytest.fixture
def api():
    """The one that `model` speaks. See tests/support/apis.py."""
    return "chat"


@pytest.fixture
def model(new_model, api):
    return new_model(api=api)


@pytest.fixture
def serve(model, tmp_path):
    """`serve(*tools_and_plugins, **toolway_yaml)` starts a gateway in this process, in front of `model`.

    Those of one test share a folder, so a second one is a restart, or with `redis_url` a replica.
    """
    with ExitStack() as stack:

        def start(*extras, store=None, **config):
            started = InProcess(write_config(tmp_path, model, config), extras, first_key(config), store)
            stack.callback(started.stop)
            return started

        yield start


@pytest.fixture
def gateway(serve):
    return serve()


@pytest.fixture
def spawn(model, tmp_path):
    """`spawn(*arguments, env=..., **toolway_yaml)` runs `toolway serve` in a process of its own."""
    with ExitStack() as stack:

        def start(*arguments, env=None, **config):
            write_config(tmp_path, model, config)
            started = OwnProcess(tmp_path, arguments, env, first_key(config))
            stack.callback(started.stop)
            return started

        yield start


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param
