"""`SessionManager` and `Session` as a program first tries them, with no kit."""

import pytest

from gateway import SessionManager, SqliteStore
from gateway.errors import BadRequestError
from tests.support.gateways import assistant, user

pytestmark = pytest.mark.anyio


@pytest.fixture
async def sessions(tmp_path):
    store = SqliteStore(tmp_path / "sessions.db")
    yield SessionManager(store, workspaces=tmp_path)
    await store.close()


async def test_a_store_needs_no_opening_and_a_session_needs_no_id(sessions):
    first, second = await sessions.get_or_create_session(), await sessions.get_or_create_session(None)

    assert first.session_id != second.session_id
    assert (await sessions.get_session(first.session_id)).record == first.record


async def test_a_message_is_given_whole_or_by_its_parts(sessions):
    session = await sessions.create_session()

    await session.add_message("user", "One")
    await session.add_message(role="assistant", content="Two")
    await session.add_message("user", "Three", name="ann")
    await session.add_message(assistant("Four"))

    assert await session.get_messages() == [
        user("One"),
        assistant("Two"),
        user("Three") | {"name": "ann"},
        assistant("Four"),
    ]


async def test_one_glob_in_place_of_a_list_does_not_allow_every_tool(sessions):
    session = await sessions.create_session()

    await session.set_allowed_tools("file_*")
    await session.allow_tools("knowledge_*")

    assert await session.get_allowed_tools() == ["file_*", "knowledge_*"]
    assert not await session.is_tool_allowed("python_exec")


async def test_what_cannot_be_stored_is_refused_by_name(sessions):
    session = await sessions.create_session()

    for attempt, complaint in (
        (sessions.create_session("s1", context={"db": object()}), "context is not JSON"),
        (session.add_message("user", "Hi", sent=object()), "message is not JSON"),
        (sessions.get_or_create_session(42), "session_id must be text"),
        (sessions.get_or_create_session("s1 "), "no space at either end"),
    ):
        with pytest.raises(BadRequestError, match=complaint):
            await attempt
