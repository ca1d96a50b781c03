from dataclasses import dataclass, field
from pathlib import Path

import pytest

from gateway import tool
from tests.support.model import call, fail, say
from tests.support.postgres import postgres, postgres_url  # noqa: F401
from tests.support.traces import traces

KEYS = [
    {"name": "web", "key": "web-secret-for-tests"},
    {"name": "ops", "key": "admin-secret-for-tests", "admin": True},
    {"name": "other", "key": "other-secret-for-tests"},
]
ADMIN = KEYS[1]["key"]


@tool(side_effects=False, cache=True)
async def look_up(text: str) -> str:
    """Look it up."""
    return f"Found {text}"


@tool(approval=True)
async def refund(text: str) -> str:
    """Refund it."""
    return f"Refunded {text}"


def parrot(request):
    """It repeats the last question. One that begins with a tool's name is first given to that tool."""
    asked = next(each["content"] for each in reversed(request["messages"]) if each["role"] == "user")
    asked = asked if isinstance(asked, str) else asked[0]["text"]
    name = asked.split()[0]
    if name in request.tool_names and request["messages"][-1]["role"] == "user":
        return call(name, {"path": "note.txt", "content": asked} if name == "file_write" else {"text": asked})
    return say(f"You said: {asked}")


@dataclass
class Site:
    """Where a test's gateways keep things."""

    folder: Path
    redis: object = None
    postgres_url: str | None = None
    settings: dict = field(default_factory=dict)

    def traces(self, text):
        return traces(text, self.folder, self.redis, self.postgres_url)


@pytest.fixture(params=["sqlite", "redis"])
def kind(request):
    """With Redis, the ledger is in PostgreSQL."""
    return request.param


@pytest.fixture
def site(kind, request, tmp_path, model):
    model.always(parrot)
    site = Site(tmp_path / "data")
    prices = {"*": {"input": 1000, "output": 2000}}
    site.settings = {"keys": KEYS, "data_dir": site.folder, "upstream": {"prices": prices}, "ledger": {"content": True}}
    site.settings |= {"secret_key": "a-secret-key-that-is-long-enough-for-tests", "rag": {"enabled": False}}
    if kind != "sqlite":
        site.settings["redis_url"] = request.getfixturevalue("redis_url")
        site.redis = request.getfixturevalue("shared_redis").client
    if kind == "redis":
        site.postgres_url = site.settings["ledger"]["url"] = request.getfixturevalue("postgres_url")
    return site


@pytest.fixture
def broken_receiver(new_model):
    """The URL of a webhook that fails, so that its deliveries stay in the queue."""
    receiver = new_model()
    receiver.always(fail(500))
    return f"{receiver.url}/events"


@pytest.fixture
def start(serve, site):
    return lambda *extras, **more: serve(look_up, refund, *extras, **site.settings | more)
