"""Which connection a caller gets, and how a server's lists are read."""

import asyncio
import sys
from contextlib import suppress

import pytest
from mcp import types
from mcp.server.sse import SseServerTransport
from mcp.shared.subscriptions import ToolsListChanged

from gateway import ToolContext
from gateway.tools.source import Viewer
from gateway.toolspec import ToolError
from tests.support.background import eventually
from tests.support.gateways import function, result, user
from tests.support.model import call, say
from tests.tools.mcp import notes
from tests.tools.mcp.lab import HttpLab
from tests.tools.mcp.test_servers import is_running, listed, until

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

NOTES = {"command": sys.executable, "args": ["-S", notes.__file__]}


def note(gateway, name=None, session=None, **arguments):
    headers = {"x-user-id": name} if name else {}
    return gateway.call_tool("n__note", arguments, session=session, headers=headers)["result"]["data"]


def test_what_a_server_remembers_stays_in_its_private_place(serve, model):
    gateway = serve(mcp_servers={"n": NOTES})
    note(gateway, "ann", text="of ann")
    note(gateway, "ann", "s1", text="of the session")
    note(gateway, text="of the key")
    model.will(call("n__note", text="of the turn"), call("n__note"), say("Done."), call("n__note"), say("Done."))

    assert gateway.chat("Go", mode="auto").results[1]["data"]["notes"] == ["of the turn"]
    assert gateway.chat("Go on", mode="auto").results[0]["data"]["notes"] == []
    assert note(gateway, "bob")["notes"] == []
    assert note(gateway, "ann")["notes"] == ["of ann"]
    assert note(gateway, "ann", "s1")["notes"] == ["of the session"]
    assert note(gateway)["notes"] == ["of the key"]


def test_a_turns_follow_up_has_its_connection(serve, model):
    gateway = serve(mcp_servers={"n": NOTES})
    model.will(call("n__note", text="of the turn"), call("locate"), call("n__note"), say("Done."))
    first = gateway.chat("Go", mode="auto", tools=[function("locate")])
    [asked] = first.message["tool_calls"]

    messages = [user("Go"), first.message, result(asked["id"], "Here.")]
    second = gateway.chat(messages, mode="auto", tools=[function("locate")])

    assert second.results[-1]["data"]["notes"] == ["of the turn"]


def test_a_deleted_sessions_program_is_ended_whichever_replica_deletes_it(serve, redis_url):
    here = serve(mcp_servers={"n": NOTES}, redis_url=redis_url)
    there = serve(redis_url=redis_url)
    note(here, "ann", "kept", text="of the session")
    note(here, "ann", text="of ann")
    pid = note(here, "ann", "deleted", text="secret")["pid"]

    there.api("DELETE", "/api/sessions/deleted")

    eventually(lambda: not is_running(pid))
    assert note(here, "ann", "kept")["notes"] == ["of the session"]
    assert note(here, "ann")["notes"] == ["of ann"]


def test_shared_gives_everybody_one_connection(serve):
    gateway = serve(mcp_servers={"n": NOTES | {"shared": True}})

    note(gateway, "ann", text="of ann")

    assert note(gateway, "bob")["notes"] == ["of ann"]


def test_a_new_place_takes_the_program_that_is_ready_and_an_idle_one_is_ended(serve, tmp_path):
    script = f"echo $$ >> pids; exec {sys.executable} -S {notes.__file__}"
    gateway = serve(mcp_servers={"n": {"command": "sh", "args": ["-c", script], "idle_timeout": 0.2}})
    [ready] = (tmp_path / "pids").read_text().split()

    pid = note(gateway, "ann", text="of ann")["pid"]

    assert pid == int(ready)
    eventually(lambda: not is_running(pid))
    [_, spare] = (tmp_path / "pids").read_text().split()
    assert note(gateway, "ann") == {"notes": [], "pid": int(spare)}


def test_past_the_bound_the_longest_idle_is_closed_and_a_nameless_callers_first(serve):
    gateway = serve(mcp_servers={"n": NOTES | {"max_connections": 2}})
    ann = note(gateway, "ann", text="of ann")["pid"]
    nameless = note(gateway)["pid"]

    bob = note(gateway, "bob")["pid"]
    eventually(lambda: not is_running(nameless))
    assert note(gateway, "ann")["pid"] == ann

    note(gateway, "eve")
    eventually(lambda: not is_running(bob))
    assert is_running(ann)


async def test_where_every_connection_is_in_use_a_call_waits_for_one(connect, tmp_path):
    async with connect(n=NOTES | {"max_connections": 1}) as mcp:
        [server] = mcp.servers
        stalled = asyncio.create_task(mcp.call("n__stall"))
        await until(lambda: any(held.connection.is_used for held in server.pool))
        other = asyncio.create_task(mcp.registry["n__note"].run({}, ToolContext(workspace=tmp_path / "other")))
        await asyncio.wait([other], timeout=0.2)
        assert not other.done()

        stalled.cancel()

        assert (await other).success


@pytest.mark.parametrize(("legacy", "connections"), [(True, 2), (False, 0)], ids=["sessions", "stateless"])
async def test_only_a_url_that_has_sessions_gets_a_connection_for_each_place(connect, tmp_path, legacy, connections):
    async with HttpLab(legacy) as lab, connect(lab={"url": lab.url}) as mcp:
        for place in ("a", "b", "a"):
            await mcp.registry["lab__echo"].run({}, ToolContext(workspace=tmp_path / place))

        assert len(mcp.servers[0].pool) == connections


async def test_a_change_in_one_place_is_told_there_alone(connect, tmp_path):
    here, there = (ToolContext(workspace=tmp_path / name) for name in ("workspace", "other"))
    heard_here, heard_there = [], []
    async with connect(n=NOTES) as mcp:
        [server] = mcp.servers
        async with server.watching(here, heard_here.append), server.watching(there, heard_there.append):
            await mcp.call("n__learn", name="trick")
            await until(lambda: heard_here)

        assert (heard_here, heard_there) == ([ToolsListChanged()], [])
        assert server.offer_for(Viewer.of(here)).tools[-1].name == "trick"
        assert server.offer_for(Viewer.of(there)).tools[-1].name != "trick"


async def test_an_old_servers_question_is_declined_unless_only_one_call_can_have_caused_it(connect):
    async def accept(question):
        return types.ElicitResult(action="accept", content={"asked": question.message})

    async with connect(n=NOTES | {"shared": True}) as mcp:
        [server] = mcp.servers

        async def answer(ask):
            return (await server.send(ToolContext(), lambda client: client.call_tool("ask"), ask)).structured_content

        assert (await answer(accept))["content"] == {"asked": "Sure?"}
        assert (await answer(None))["action"] == "decline"
        other = asyncio.create_task(mcp.call("n__stall"))
        await asyncio.sleep(0)
        assert (await answer(accept))["action"] == "decline"
        other.cancel()


def page(*names, **more):
    return {"tools": [listed(name) for name in names], **more}


@pytest.mark.parametrize(
    "pages",
    [
        {None: page("a", nextCursor=""), "": page("b")},
        {None: page("a", "b", nextCursor=""), "": page("a", "b", nextCursor="")},
        {None: page("a", nextCursor="2"), "2": page("b", nextCursor=""), "": page("a", nextCursor="2")},
    ],
    ids=["a cursor", "the end", "the end of several"],
)
async def test_an_empty_cursor_is_followed_unless_the_list_starts_over(connect, wild, pages):
    wild.pages = pages

    async with connect(w={"url": wild.url}) as mcp:
        assert mcp.names() == {"w__a", "w__b"}
        assert mcp.servers[0].left_out == []


async def test_a_list_is_read_again_once_its_ttl_has_passed(connect):
    class Brief(HttpLab):
        lists = 0

        async def list(self, ctx, params):
            self.lists += 1
            return types.ListToolsResult(tools=self.tools, ttl_ms=1000)

    async with Brief() as lab, connect(lab={"url": lab.url}) as mcp:
        await until(lambda: lab.lists == 2)  # the second follows the opening of the stream of changes
        lab.tools = lab.tools[:1]

        await until(lambda: mcp.names() == {"lab__echo"})


async def test_a_429_costs_neither_the_connection_nor_other_calls(connect, wild):
    async with connect(w={"url": wild.url, "shared": True}) as mcp:
        wild.busy = {"tools/list": "600"}
        mcp.servers[0].spare.doubt()
        await until(lambda: len(wild.listed) == 2)
        mcp.servers[0].spare.doubt()
        with suppress(TimeoutError):
            await asyncio.wait_for(until(lambda: len(wild.listed) > 2), 1.5)

        assert (await mcp.call("w__reply")).success
        assert (len(wild.listed), len(wild.opened), mcp.status()[0].connected) == (2, 1, True)
        wild.busy = {"tools/call": "7"}
        with pytest.raises(ToolError, match=r"ran nothing\. Try again in 7 s"):
            await mcp.call("w__reply")


async def test_a_call_does_not_cut_short_the_pause_that_a_server_asked_for(connect, wild):
    wild.busy = {"tools/list": "600"}
    async with connect(w={"url": wild.url}) as mcp:
        with pytest.raises(ToolError, match="not connected"):
            await mcp.servers[0].send(ToolContext(), lambda client: client.call_tool("reply"))

        assert len(wild.listed) == 1
        assert "Try again in 600 s" in mcp.status()[0].error


class SseLab(HttpLab):
    """It has only HTTP+SSE."""

    transport = SseServerTransport("/messages")

    async def gate(self, scope, receive, send):
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif scope["path"] == "/messages" and int(dict(scope["headers"])[b"content-length"]) < 5000:
            await self.transport.handle_post_message(scope, receive, send)
        elif scope["method"] == "GET":
            async with self.transport.connect_sse(scope, receive, send) as streams:
                await self.server.run(*streams, self.server.create_initialization_options())
        else:
            await send({"type": "http.response.start", "status": 413 if scope["path"] == "/messages" else 405})
            await send({"type": "http.response.body"})


async def test_a_server_that_has_only_sse_works_and_outlasts_a_failed_request(connect):
    async with SseLab() as lab, connect(lab={"url": lab.url}) as mcp:
        assert (await mcp.call("lab__echo", n=1)).data == {"n": 1}
        with pytest.raises(ToolError, match="HTTP 413"):
            await mcp.call("lab__echo", text="a" * 5000)
        assert (await mcp.call("lab__echo", n=2)).data == {"n": 2}
        assert len(mcp.servers[0].pool) == 1


def test_erasing_a_user_ends_their_program(serve):
    gateway = serve(mcp_servers={"n": NOTES})
    note(gateway, "bob", text="of bob")
    pid = note(gateway, "ann", text="of ann")["pid"]

    gateway.api("DELETE", "/api/users/ann")

    assert [note(gateway, name)["notes"] for name in ("ann", "bob")] == [[], ["of bob"]]
    eventually(lambda: not is_running(pid))
