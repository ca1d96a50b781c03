import pytest

from gateway.session import SessionManager
from tests.support.stores import place, redis_store, store  # noqa: F401


@pytest.fixture
def sessions(store, tmp_path):  # noqa: F811
    return SessionManager(store, workspaces=tmp_path / "workspaces")
