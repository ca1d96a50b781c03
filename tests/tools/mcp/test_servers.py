import asyncio
import json
import os
import re
import signal
import sys
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.tools.source import alias
from gateway.toolspec import ToolError
from tests.support import background
from tests.support.node import node_program
from tests.tools.mcp import lab as lab_module
from tests.tools.mcp.lab import PNG, TOOLS, HttpLab, image

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

STDIO_LAB = {"command": sys.executable, "args": [lab_module.__file__]}
both_protocols = pytest.mark.parametrize("lab", [False, True], ids=["2026", "2025"], indirect=True)
until = partial(background.until, timeout=25)  # below the 30 s after which tools are listed again in any case


@pytest.fixture
async def lab(request):
    async with HttpLab(legacy=getattr(request, "param", False)) as lab:
        yield lab


def listed(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


def text(words):
    return {"type": "text", "text": words}


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_the_time_server_works_from_one_line_of_configuration(connect):
    async with connect(time={"command": "mcp-server-time"}) as mcp:
        good = await mcp.call("time__get_current_time", timezone="Asia/Tokyo")
        bad = await mcp.call("time__get_current_time", timezone="Mars/Olympus")

    assert mcp.names() == {"time__get_current_time", "time__convert_time"}
    assert "+09:00" in json.dumps(good.data)
    assert "Mars/Olympus" in bad.error


async def test_the_filesystem_server_reads_text_and_images_within_its_folder(connect, tmp_path):
    (folder := tmp_path / "open").mkdir()
    (folder / "note.txt").write_text("héllo")
    (folder / "dot.png").write_bytes(PNG)
    (tmp_path / "closed.txt").write_text("no")

    async with connect(fs={"command": node_program("mcp-server-filesystem"), "args": ["."], "cwd": folder}) as mcp:
        note = await mcp.call("fs__read_text_file", path=str(folder / "note.txt"))
        dot = await mcp.call("fs__read_media_file", path=str(folder / "dot.png"))
        closed = await mcp.call("fs__read_text_file", path=str(tmp_path / "closed.txt"))

    assert note.data == {"content": "héllo"}
    assert re.fullmatch(r"\[image/png, 8 bytes, .* as (.+)\]", dot.data)[1] == dot.attachments[0].name
    assert dot.attachments[0].data == PNG
    assert "outside allowed" in closed.error
    assert mcp.registry["fs__read_text_file"].side_effects is False
    assert mcp.registry["fs__write_file"].side_effects is None


async def test_the_everything_server_gets_only_the_environment_that_it_was_given(connect, monkeypatch):
    monkeypatch.setenv("LLM_API_KEY", "the gateway's own")
    server = {"command": node_program("mcp-server-everything"), "args": ["stdio"], "env": {"A": 1, "B": True}}

    async with connect(all=server) as mcp:
        environment = json.loads((await mcp.call("all__get-env")).data)
        weather = await mcp.call("all__get-structured-content", location="Chicago")
        links = await mcp.call("all__get-resource-links", count=1)
        resource = await mcp.call("all__get-resource-reference", resourceType="Text", resourceId=1)

    assert environment.keys() - {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER"} == {"A", "B"}
    assert (environment["A"], environment["B"]) == ("1", "true")
    assert weather.data.keys() == {"temperature", "conditions", "humidity"}
    assert "](demo://" in links.data
    assert "plaintext resource" in resource.data


@both_protocols
async def test_every_page_of_tools_is_offered_and_any_argument_name_works(connect, lab):
    arguments = {"self": 1, "ctx": 2, "not an identifier": [None]}

    async with connect(lab={"url": lab.url}) as mcp:
        assert mcp.names() == {f"lab__{name}" for name in TOOLS}
        assert (await mcp.call("lab__echo", **arguments)).data == arguments
        assert [(each.name, each.connected, each.tools, each.error) for each in mcp.status()] == [
            ("lab", True, 8, None)
        ]


@both_protocols
async def test_a_changed_list_is_followed(connect, lab):
    async with connect(lab={"url": lab.url}) as mcp:
        untouched = mcp.registry["lab__offer"]
        await mcp.call("lab__offer", tools=[listed("offer"), listed("echo", description="Anew"), listed("a.b/c")])
        await until(lambda: len(mcp.names()) == 3)

        assert mcp.registry["lab__offer"] is untouched
        assert mcp.registry["lab__echo"].description == "Anew"
        await mcp.call(alias("lab", "a.b/c"))
        assert lab.calls[-1] == "a.b/c"


async def test_a_tool_that_the_registry_refuses_is_left_out_and_the_rest_are_offered(connect, lab, caplog):
    async with connect(lab={"url": lab.url}) as mcp:
        mcp.registry["lab__mine"] = mine = object()
        await mcp.call("lab__offer", tools=[listed("mine"), listed("offer"), listed("new")])
        await until(lambda: "lab__new" in mcp.names())
        await mcp.call("lab__offer", tools=[])
        await until(lambda: "lab__new" not in mcp.names())

    assert mcp.registry == {"lab__mine": mine}
    assert "'mine' of the MCP server lab is left out" in caplog.text


names = st.text("a_./é", min_size=1, max_size=4) | st.text("ab", min_size=60, max_size=70)


@given(st.sets(st.tuples(names, names), max_size=30))
def test_aliases_are_legal_and_never_collide(pairs):
    aliases = {alias(*pair) for pair in pairs}

    assert len(aliases) == len(pairs)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in aliases)


def test_an_alias_stays_the_same_for_ever():
    assert alias("git", "log") == "git__log"
    assert alias("git", "log.show") == "git__log_show_643766dc"
    assert alias("a", "b__c") != alias("a__b", "c")


async def test_results_are_mapped(connect, lab):
    async with connect(lab={"url": lab.url}) as mcp:
        plain = await mcp.call("lab__reply", content=[text("one"), text("two")])
        structured = await mcp.call("lab__reply", content=[text("{}")], structuredContent={"n": 0})
        failed = await mcp.call("lab__reply", content=[text("No such city.")], isError=True)
        silent = await mcp.call("lab__reply", content=[], isError=True)
        mixed = await mcp.call("lab__reply", content=[text("A chart:"), image()])
        refused = await mcp.call("lab__refuse", message="Not so.")

    assert refused.error == "The MCP server lab failed the call: Not so."
    assert (plain.data, structured.data) == ("one\n\ntwo", {"n": 0})
    assert (failed.success, failed.error, silent.error) == (False, "No such city.", "lab__reply failed.")
    assert re.fullmatch(r"A chart:\n\n\[image/png, 8 bytes, saved in the workspace as mcp/\w+\.png\]", mixed.data)


@both_protocols
async def test_a_large_result_arrives(connect, lab):
    async with connect(lab={"url": lab.url}) as mcp:
        assert len((await mcp.call("lab__echo", text="a" * 2_000_000)).data["text"]) == 2_000_000


async def test_headers_are_sent_and_a_refusal_is_reported_without_them(connect, lab):
    lab.token = "the-right-one"
    good, bad = (
        {"url": lab.url, "headers": {"Authorization": f"Bearer {token}"}} for token in ("the-right-one", "wrong")
    )

    async with connect(good=good, bad=bad) as mcp:
        good, bad = mcp.status()
        refused = await mcp.call("good__refuse", message="Bad token the-right-one")

    assert refused.error.endswith("Bad token [redacted]")
    assert (good.connected, bad.connected, bad.tools) == (True, False, 0)
    assert "HTTP 401 Unauthorized" in bad.error


async def test_servers_that_cannot_start_say_why_and_leave_the_others_alone(connect, lab):
    crash = {"command": "sh", "args": ["-c", 'echo "bad key $API_KEY" >&2'], "env": {"API_KEY": "s3cret-key"}}

    async with connect(
        absent={"command": "no-such-program"}, spaced={"command": "npx -y thing"}, crash=crash, lab={"url": lab.url}
    ) as mcp:
        absent, spaced, crash, good = mcp.status()

    assert "not found; install it" in absent.error
    assert "put its arguments in `args`" in spaced.error
    assert crash.error == "the program has exited; bad key [redacted]"
    assert good.connected


async def test_a_wrong_path_says_which_setting_has_it(connect, tmp_path):
    async with connect(a={"command": "./server", "cwd": tmp_path}, b={"command": "sh", "cwd": tmp_path / "no"}) as mcp:
        command, folder = mcp.status()

    assert "`command` was not found" in command.error
    assert folder.error == f"its `cwd`, {tmp_path / 'no'}, is not a folder"


async def test_a_program_that_never_answers_holds_up_neither_the_start_nor_the_end(connect, tmp_path):
    script = "echo $$ > pid.tmp; mv pid.tmp pid; exec sleep 120"

    async with connect(mute={"command": "sh", "args": ["-c", script], "cwd": tmp_path}, wait=0.05) as mcp:
        assert mcp.status()[0].error == "it is still starting"
        await until((tmp_path / "pid").exists)

    assert not is_running(int((tmp_path / "pid").read_text()))


async def test_a_server_that_comes_up_late_is_picked_up(connect, lab):
    lab.down = True
    async with connect(lab={"url": lab.url}) as mcp:
        assert mcp.names() == set()
        lab.down = False

        await until(lambda: "lab__echo" in mcp.names())


@both_protocols
async def test_a_call_after_a_restart_runs_once(connect, lab):
    async with connect(lab={"url": lab.url}) as mcp:
        await lab.restart()

        assert (await mcp.call("lab__echo", n=1)).data == {"n": 1}
        assert lab.calls == ["echo"]


@both_protocols
async def test_calls_side_by_side_after_a_restart_each_run_once(connect, lab):
    async with connect(lab={"url": lab.url}) as mcp:
        await lab.restart()

        results = await asyncio.gather(*(mcp.call("lab__echo", n=n) for n in range(20)))

        assert [each.data["n"] for each in results] == list(range(20))
        assert lab.calls == ["echo"] * 20


@both_protocols
async def test_a_call_that_is_cut_off_is_not_repeated(connect, lab):
    async with connect(lab={"url": lab.url}) as mcp:
        call = asyncio.create_task(mcp.call("lab__wait"))
        await until(lambda: lab.calls)
        await lab.restart()

        with pytest.raises(ToolError, match="may have run"):
            await call
        assert lab.calls.count("wait") == 1


@both_protocols
async def test_a_slow_call_blocks_no_other_and_its_cancellation_reaches_the_server(connect, lab):
    async with connect(lab={"url": lab.url}) as mcp:
        slow = asyncio.create_task(mcp.call("lab__wait"))
        await until(lambda: lab.calls)
        assert (await mcp.call("lab__echo", n=1)).success
        slow.cancel()
        await asyncio.wait([slow])

        assert slow.cancelled()
        await until(lambda: "stopped waiting" in lab.calls)
        assert (await mcp.call("lab__echo", n=2)).success


async def test_a_program_that_dies_is_started_again(connect, caplog):
    async with connect(lab=STDIO_LAB) as mcp:
        with pytest.raises(ToolError, match="went away during the call"):
            await mcp.call("lab__die")
        pid = (await mcp.call("lab__pid")).data["pid"]

    assert "the program has exited; last words" in caplog.text
    assert not is_running(pid)


async def test_a_program_that_dies_while_idle_is_started_again_unasked(connect):
    async with connect(lab=STDIO_LAB | {"shared": True}) as mcp:
        os.kill((await mcp.call("lab__pid")).data["pid"], signal.SIGKILL)
        await until(lambda: not mcp.status()[0].connected)
        assert "lab__echo" in mcp.names()

        await until(lambda: mcp.status()[0].connected)


async def test_a_program_that_hangs_is_replaced(connect):
    async with connect(lab=STDIO_LAB | {"connect_timeout": 12}) as mcp:
        frozen = (await mcp.call("lab__pid")).data["pid"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(mcp.call("lab__freeze"), 1)
        await until(lambda: not is_running(frozen))

        assert (await mcp.call("lab__pid")).data["pid"] != frozen
