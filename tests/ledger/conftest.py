import pytest

from tests.support.postgres import postgres, postgres_url  # noqa: F401

KEYS = [{"name": "ops", "key": "admin-secret-for-tests", "admin": True}, {"name": "web", "key": "web-secret-for-tests"}]
PRICES = {"test-model": {"input": 1000, "cached_input": 100, "output": 2000}}
"""The scripted model's usual reply costs 0.02."""


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def start(request, serve):
    """`serve`, with keys and prices, on each of the two databases."""
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None

    def start(*extras, ledger=None, upstream=None, **config):
        config = {"keys": KEYS, "upstream": {"prices": PRICES} | (upstream or {})} | config
        return serve(*extras, ledger={"url": url} | (ledger or {}), **config)

    return start
