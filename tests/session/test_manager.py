"""Sessions, on every store."""

import asyncio
import time

import pytest

from gateway.errors import BadRequestError, ConflictError, GoneError, NotFoundError
from gateway.session import SessionManager, SessionRecord
from tests.support.gateways import assistant, result, system, user

pytestmark = pytest.mark.anyio


async def idle_too_long(sessions, session_id, **spec):
    return await sessions.add(
        SessionRecord(key="default", session_id=session_id, ttl=60, last_active=time.time() - 61, **spec)
    )


async def test_a_session_keeps_its_settings_and_its_messages(sessions, store):
    spec = {"allowed_tools": ["a*"], "mode": "auto", "model": "m", "user": "张三", "context": {"n": [1]}, "ttl": 50}
    made = await sessions.create_session("会话 {1}", **spec)
    for message in (system("Old."), user("Hi\0 😀"), assistant("Hello"), system("New.")):
        await made.add_message(message)

    found = await SessionManager(store).get_session("会话 {1}")

    assert {name: getattr(found.record, name) for name in spec} == spec
    assert await found.get_messages() == [system("New."), user("Hi\0 😀"), assistant("Hello")]
    assert await found.get_messages(after=2) == [system("New."), assistant("Hello")]
    assert [(each.id, each.parent_id) for each in await found.entries()] == [(1, None), (2, None), (3, 2), (4, 3)]
    assert [each.id for each in await found.entries(after=1, limit=2)] == [2, 3]


async def test_an_id_belongs_to_its_key(sessions):
    await (await sessions.create_session("s1", key="a")).add_message(user("Mine"))

    assert await sessions.get_session("s1", key="b") is None
    assert await (await sessions.get_or_create_session("s1", key="b")).get_messages() == []
    assert await sessions.delete_session("s1", key="b")
    assert await (await sessions.get_or_create_session("s1", key="a")).get_messages() == [user("Mine")]
    with pytest.raises(ConflictError):
        await sessions.create_session("s1", key="a")
    with pytest.raises(NotFoundError):
        await sessions.require_session("s1", key="b")


async def test_writers_at_once_lose_nothing(sessions, store):
    managers = [sessions, SessionManager(store)] * 10
    handles = await asyncio.gather(*(each.get_or_create_session("s1") for each in managers))

    await asyncio.gather(
        *(each.add_message(user(str(n))) for n, each in enumerate(handles)),
        *(each.disallow_tool(f"t{n}") for n, each in enumerate(handles)),
    )

    assert sorted(int(each["content"]) for each in await handles[0].get_messages()) == list(range(20))
    assert set(handles[0].record.denied_tools) == {f"t{n}" for n in range(20)}


async def test_a_change_of_permissions_reaches_every_handle(sessions):
    first = await sessions.create_session("s1", allowed_tools=["file_*"])
    second = await sessions.get_session("s1")

    await first.allow_tools(["calculator", "web_search"])
    await first.disallow_tool("file_write")
    await first.disallow_tool("web_search")
    assert await second.get_allowed_tools() == ["file_*", "calculator"]
    assert [await second.is_tool_allowed(name) for name in ("file_read", "file_write", "other")] == [True, False, False]

    await first.allow_tool("file_write")
    assert await second.is_tool_allowed("file_write")

    await first.reset_tool_permissions()
    assert await second.get_allowed_tools() is None
    assert await second.is_tool_allowed("web_search")


async def test_a_result_needs_its_call_and_a_call_gets_a_result(sessions):
    session = await sessions.create_session()
    calls = [{"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    with pytest.raises(BadRequestError, match="no call of that id"):
        await session.add_message(result("c1", "1"))

    await session.add_message({"role": "assistant", "tool_calls": calls})
    await session.add_message(user("Never mind"))

    assert [each["role"] for each in await session.get_messages()] == ["assistant", "tool", "user"]


async def test_deleting_removes_the_tape_the_notes_and_the_files(sessions, store):
    session = await sessions.create_session("s1")
    await session.add_message(user("Private"))
    await store.commit(session.change().put("note", b"private"))
    session.workspace.mkdir(parents=True)

    assert [await sessions.delete_session("s1") for _ in range(2)] == [True, False]

    assert not await store.commit(session.change().put("late", b""))
    assert await store.scan(session.home, "") == []
    assert not session.workspace.exists()
    assert not await sessions.has_any("default")


async def test_a_later_session_of_the_same_id_gets_nothing_of_the_earlier_one(sessions):
    old = await sessions.create_session("s1")
    await sessions.delete_session("s1")
    old.workspace.mkdir(parents=True)  # as a tool does that was still running

    new = await sessions.create_session("s1")

    assert not new.workspace.exists()
    for late in (old.add_message(user("Late")), old.disallow_tool("x"), old.is_tool_allowed("x")):
        with pytest.raises(GoneError):
            await late
    assert await new.get_messages() == []


@pytest.mark.parametrize(
    "spec",
    [{"allowed_tools": []}, {"denied_tools": ["x"]}, {"model": "m"}, {"max_tokens": 0}, {"user": "a"}, {"context": {}}],
)
async def test_a_restricted_id_never_comes_back_by_itself(sessions, spec):
    await idle_too_long(sessions, "expired", **spec)
    await sessions.create_session("deleted", **spec)
    await sessions.delete_session("deleted")
    await sessions.cleanup_expired_sessions()

    for session_id in ("expired", "deleted"):
        with pytest.raises(GoneError):
            await sessions.get_or_create_session(session_id)
        assert await (await sessions.create_session(session_id)).is_tool_allowed("x")


async def test_cleanup_takes_only_the_sessions_that_are_idle(sessions):
    for name in ("idle", "idle too"):
        await idle_too_long(sessions, name)
    await (await idle_too_long(sessions, "used since")).touch()
    await sessions.create_session("for ever", ttl=0)

    async with (await idle_too_long(sessions, "in a turn")).exclusive():
        assert await sessions.cleanup_expired_sessions() == 2

    assert await sessions.cleanup_expired_sessions() == 1
    assert [each.session_id async for each in sessions.list_sessions()] == ["for ever", "used since"]


async def test_readers_at_once_all_find_an_expired_session_gone(sessions):
    await idle_too_long(sessions, "s1")

    assert await asyncio.gather(*(sessions.get_session("s1") for _ in range(5))) == [None] * 5


async def test_sessions_are_listed_in_order_and_by_key(sessions):
    names = [("a", "x"), ("a", "x y"), ("a", "é"), ("a b", "1"), ("ab", "1")]
    for key, session_id in reversed(names):
        await sessions.create_session(session_id, key=key)

    async def listed(key, after=None):
        return [(each.record.key, each.session_id) async for each in sessions.list_sessions(key=key, after=after)]

    assert await listed(None) == names
    assert await listed("a") == names[:3]
    assert await listed("a", names[0]) == names[1:3]
    assert await listed("ab") == names[4:]


async def test_a_clock_that_is_fast_for_a_moment_deletes_no_files(sessions, monkeypatch):
    notes = [sessions.workspaces / kind / "one" / "notes.txt" for kind in ("callers", "conversations")]
    for each in notes:
        each.parent.mkdir(parents=True)
        each.write_text("Kept.")
    true_time = time.time

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + 365 * 86400)
        await sessions.cleanup_caller_workspaces()
        await sessions.cleanup_conversation_workspaces(86400)

    assert [each.read_text() for each in notes] == ["Kept.", "Kept."]


async def test_a_clock_that_is_fast_for_a_moment_expires_no_session(sessions, monkeypatch):
    await sessions.create_session("s1", ttl=600)
    true_time = time.time

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + 3600)
        await sessions.cleanup_expired_sessions()
        await sessions.get_session("s1")

    assert await sessions.get_session("s1")
