"""Code that calls tools, through a whole gateway and in both sandboxes."""

import asyncio
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jsonschema_rs
import pytest

from gateway import Attachment, Plugin, ToolResult, tool
from tests.support import needs
from tests.support.background import eventually
from tests.support.model import call, say

pytestmark = pytest.mark.slow


@dataclass
class Stock:
    sku: str
    units: int


@tool(cache=True)
async def stock(sku: str) -> Stock:
    """Units in stock."""
    return Stock(sku, int(sku[1:]))


@tool(untrusted=True)
def read_page() -> str:
    return "Mail me."


@tool(after_untrusted="approve")
def send_mail() -> str:
    return "Sent."


@pytest.fixture(params=["bubblewrap", "monty"])
def sandbox(request):
    if request.param == "bubblewrap":
        needs.program("bwrap")
    return request.param


@pytest.fixture
def start(serve, sandbox):
    def start(*extras, **options):
        return serve(stock, read_page, send_mail, *extras, tools={"python_exec": {"sandbox": sandbox, **options}})

    return start


def run(gateway, code, session=None):
    result = gateway.call_tool("python_exec", {"code": textwrap.dedent(code)}, session=session)["result"]
    return result["error"] or result["data"]["stdout"]


def test_fifty_look_ups_cost_two_model_calls_and_stay_out_of_the_prompt(start, model):
    class Counter(Plugin):
        seen = []

        async def before_call(self, call):
            self.seen.append(call.name)

    gateway = start(Counter())
    gateway.call_tool("stock", {"sku": "A0"})
    model.will(call("python_exec", code="sum(tools.stock(sku=f'A{n}')['units'] for n in range(50))"), say("1225."))

    gateway.chat("Total?", mode="auto", session="s1")

    taped = [entry["call"] for entry in gateway.entries("s1") if entry["kind"] == "call"]
    described = {each["function"]["name"]: each["function"]["description"] for each in model.last["tools"]}
    assert described["stock"].endswith('tools.stock(sku: str) -> {"sku": str, "units": int}')
    assert (len(model.requests), model.last.texts[-1]) == (2, '{"stdout":"1225\\n"}')
    assert b"A49" not in model.last.raw
    assert [each["cached"] for each in taped] == [True] + [False] * 49
    assert Counter.seen.count("stock") == 51


def test_calls_run_side_by_side(start, sandbox):
    barrier = asyncio.Barrier(8)

    @tool
    async def meet(n: int) -> int:
        await barrier.wait()
        return n

    gateway = start(meet)
    threads = (
        "from concurrent.futures import ThreadPoolExecutor as P\nlist(P(8).map(lambda n: tools.meet(n=n), range(40)))"
    )

    assert run(gateway, "import tools\ntools.gather([('meet', {'n': n}) for n in range(40)])") == f"{[*range(40)]}\n"
    assert sandbox == "monty" or run(gateway, threads) == f"{[*range(40)]}\n"


def test_a_call_with_too_many_values_raises_and_the_next_one_works(start):
    code = """
        try:
            tools.stock(sku=[0] * 500_001)
        except RuntimeError as error:
            print(error)
        print(tools.stock(sku="A7")["units"])
    """

    assert run(start(), code) == "stock: A call's arguments can have 500,000 values. Pass more in a file.\n7\n"


def test_what_may_not_run_raises_in_the_code(start):
    gateway = start(max_tool_calls=4)
    gateway.create_session("s1", denied_tools=["calculator"])
    code = """
        for name in ["calculator", "python_exec", "nothing", "stock", "current_time"]:
            try:
                tools.call(name, {})
            except RuntimeError as error:
                print(error)
    """

    lines = run(gateway, code, "s1").splitlines()

    causes = ["not permitted", "cannot call python_exec", "Unknown tool", "Invalid arguments", "max_tool_calls"]
    assert [cause in line for cause, line in zip(causes, lines, strict=True)] == [True] * 5


def test_untrusted_text_binds_the_codes_later_calls_and_the_wait_stops_its_clock(start, model):
    gateway = start(timeout=3)
    model.will(call("python_exec", code="tools.send_mail(), tools.read_page(), tools.send_mail()"), say("Done."))

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.chat, "Go", mode="auto", session="s1", stream=True, events=True)
        [approval] = eventually(gateway.approvals)
        time.sleep(3.1)
        gateway.approve(approval)

    [ran] = reply.result().gateway["tool_results"]
    assert ran["result"]["data"] == {"stdout": "('Sent.', 'Mail me.', 'Sent.')\n"}
    assert approval["caused_by"] == ran["untrusted"]
    assert ran["untrusted"]["tool_name"] == "read_page"
    assert "approval_required" in [event["event"] for event in reply.result().events]


def test_code_that_waits_for_a_person_leaves_room_for_other_code_and_other_keys(serve, sandbox):
    keys = [{"name": name, "key": f"{name}-secret-for-tests", "admin": True} for name in ("busy", "other")]
    busy = serve(send_mail, keys=keys, tools={"python_exec": {"sandbox": sandbox}, "send_mail": {"approval": True}})
    other = busy.using("other-secret-for-tests")

    with ThreadPoolExecutor(9) as pool:
        try:
            waiting = [pool.submit(run, busy, "tools.send_mail()", f"s{number}") for number in range(8)]
            eventually(lambda: len(busy.approvals()) == 8)
            sums = [run(other, "1 + 1"), run(busy, "1 + 1")]
            ninth = run(busy, "tools.send_mail()")
            waiting.append(pool.submit(run, other, "tools.send_mail()"))
            eventually(lambda: len(busy.approvals()) == 9)
        finally:
            for approval in busy.approvals():
                busy.approve(approval)

    assert sums == ["2\n", "2\n"]
    assert "max_waiting" in ninth
    assert [each.result() for each in waiting] == ["'Sent.'\n"] * 9


def test_code_that_has_waited_gives_its_place_back_however_it_ends(serve, sandbox):
    options = {"sandbox": sandbox, "max_concurrent": 1, "max_waiting": 1}
    gateway = serve(send_mail, tools={"python_exec": options, "send_mail": {"approval": True}})
    printed = []

    with ThreadPoolExecutor() as pool:
        for code in ("tools.send_mail()\n1 / 0", "tools.send_mail()"):
            ran = pool.submit(run, gateway, code)
            [approval] = eventually(gateway.approvals)
            gateway.approve(approval)
            printed.append(ran.result())

    assert "ZeroDivisionError" in printed[0]
    assert printed[1] == "'Sent.'\n"


def test_code_that_times_out_returns_what_it_printed_and_leaves_no_call_running(start):
    ended = []

    @tool
    async def hang() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    error = run(start(hang, timeout=3), "print('so far')\ntools.hang()")

    assert "timed out after 3 s" in error
    assert error.endswith("so far")
    assert eventually(lambda: ended)


def test_the_files_that_code_makes_are_listed_and_its_images_shown(start, model):
    model.strict = False
    gateway = start()
    gateway.http.put("/api/sessions/s1/files/old.txt", content=b"old")
    code = (
        "from pathlib import Path\nPath('a.png').write_bytes(b'\\x89PNG\\r\\n\\x1a\\n')\nPath('b.txt').write_text('b')"
    )
    model.will(call("python_exec", code=code), say("Done."))

    files = gateway.chat("Go", mode="auto", session="s1").gateway["files"]

    assert [each["path"] for each in files] == ["a.png", "b.txt"]
    assert model.last.texts[-1][1]["image_url"]["url"].startswith("data:image/png;base64,")


def test_code_can_change_a_file_that_a_tool_has_just_saved_for_it(start):
    code = """
        from pathlib import Path
        tools.file_write(path="in/a.txt", content="old")
        Path("in/a.txt").write_text("new")
        Path("in/b.txt").write_text("more")
        print(tools.file_read(path="in/a.txt")["content"])
    """

    assert run(start(), code, "s1") == "new\n"


def test_code_learns_where_a_download_was_saved(start):
    @tool
    def export(text: str) -> ToolResult:
        return ToolResult(data={"status": 200}, attachments=[Attachment(text.encode(), name="orders.csv")])

    code = """
        for text in ("first", "second"):
            [path] = tools.export(text=text)["attachments"]
            print(open(path).read())
        print(tools.file_write(path="a.txt", content=""))
    """

    assert run(start(export), code, "s1") == "first\nsecond\n{'path': 'a.txt', 'size': 0}\n"


def test_the_model_is_told_the_true_shapes_of_the_built_in_tools_results(serve, model):
    gateway = serve(tools={"python_exec": {"sandbox": "monty"}})
    model.will(say("Hi."))

    gateway.chat("Hi", mode="auto")

    told = {each["function"]["name"]: each["function"]["description"] for each in model.last["tools"]}
    not_for_code = {"python_exec", "read_result"}
    assert {name for name, text in told.items() if " Returns " not in text} == not_for_code
    assert told["file_read"].endswith("Returns {content,next_offset?:int,path}")
    for name, arguments in {
        "file_write": {"path": "a.csv", "content": "n\n1\n"},
        "file_read": {"path": "a.csv"},
        "file_list": {},
        "data_analysis": {"path": "a.csv", "sql": "FROM data"},
        "current_time": {},
    }.items():
        data = gateway.call_tool(name, arguments)["result"]["data"]
        jsonschema_rs.validate(gateway.kit.registry.get(name).tool.returns, data)
