import json
import signal
import subprocess
import sys
import threading

import pytest

from gateway.upstream.local.model import REQUIRED_MODULES
from tests.cli.terminals import CTRL_C, ESCAPES
from tests.support import needs
from tests.support.background import eventually
from tests.support.gateways import clean_environment, toolway
from tests.support.model import call, fail, say

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    """Starts `toolway run`, with its standard error going to the file `steps`."""
    with (tmp_path / "steps").open("w") as steps:
        started = []

        def run(*arguments):
            command = [sys.executable, "-m", "gateway", "run", *arguments]
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": steps}
            started.append(subprocess.Popen(command, cwd=tmp_path, env=clean_environment(), text=True, **pipes))
            return started[-1]

        yield run
        for process in started:
            with process:
                process.kill()


def test_the_steps_go_to_standard_error_and_only_the_answer_to_standard_output(project, model):
    thought = say("Let me work it out.", reasoning_content="A product.")
    model.will(
        thought + call("calculator", expression="6*7") + call("missing"), call("echo", text="a"), say("It is 42.")
    )

    done = toolway("run", "What is", "6*7?", cwd=project())

    assert model.last.texts[1] == "What is 6*7?"
    assert (done.returncode, done.stdout) == (0, "It is 42.\n")
    assert done.stderr.startswith('A product.\nLet me work it out.\n→ calculator {"expression": "6*7"}\n')
    assert "✓ calculator 42" in done.stderr
    assert "✗ missing Unknown tool" in done.stderr
    assert "echoing" in done.stderr
    assert "It is 42." not in done.stderr


def test_text_from_the_model_and_from_tools_stays_text(project, model):
    model.will(say(ESCAPES, reasoning_content=ESCAPES) + call("echo", text=ESCAPES) + call(ESCAPES), say(ESCAPES))

    done = toolway("run", "Hi", "-v", cwd=project())

    for output in (done.stdout, done.stderr):
        assert "[bold red]x[/] [/nothing] \\u001b]0;title\\u0007" in output
        assert not set("\x1b\x07\x9b\u202e") & set(output)


def test_json_holds_the_whole_result_and_the_options_reach_the_turn(project, model, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.txt").write_text("tapir")
    model.will(call("file_read", path="a.txt") + call("file_write", path="b.txt", content="ok"), say(ESCAPES))
    options = ["--json", "--workspace", "mine", "--tools", "file_read,file_w*", "--model", "other"]

    done = toolway("run", "-", *options, cwd=project(), input="\ufeffRead a.txt")

    result = json.loads(done.stdout)
    assert (result["output"], result["steps"], result["prompt_tokens"]) == (ESCAPES, 2, 20)
    assert result["used_tools"] == ["file_read", "file_write"] == model.last.tool_names
    assert result["tool_results"][0]["result"]["data"]["content"] == "tapir"
    assert (model.last["model"], model.last.texts[0]) == ("other", "Read a.txt")
    assert (tmp_path / "mine/b.txt").read_text() == "ok"


def test_a_failure_exits_with_1_and_is_json_where_that_was_asked_for(project, model):
    model.will(fail(401, "Bad key upstream-secret \x1b[2J"))

    done = toolway("run", "Hi", "--json", cwd=project())

    assert done.returncode == 1
    assert "answered 401" in json.loads(done.stdout)["error"]["message"]
    assert done.stderr == "toolway: The upstream 'main' answered 401: Bad key [redacted] \\u001b[2J\n"


def test_an_answer_forced_by_the_step_limit_is_printed_and_exits_with_3(project, model):
    model.will(call("echo", text="a"), say("So far: a."))

    done = toolway("run", "Hi", "--max-steps", "2", cwd=project())

    assert (done.returncode, done.stdout) == (3, "So far: a.\n")
    assert "--max-steps" in done.stderr


def test_a_confirmation_exits_with_3_and_is_answered_in_the_session(project, model):
    folder = project(tools={"echo": {"confirm": True}})
    model.will(call("echo", text="a"), say("Done."))

    asked = toolway("run", "Hi", "--session", "s", cwd=folder)
    done = toolway("run", "yes", "--session", "s", cwd=folder)

    assert (asked.returncode, "Please confirm this call" in asked.stdout) == (3, True)
    assert (done.returncode, done.stdout, model.last.texts[-1]) == (0, "Done.\n", "a")


def test_beside_a_server_it_shares_sessions_and_says_what_waits_for_approval(project, serve, model, start, tmp_path):
    keys = [{"name": "default", "key": "admin-secret-for-tests", "admin": True}]
    gateway = serve(keys=keys)
    model.will(say("Hello, Ann."), call("refund", order="o1"), say("Done."))
    gateway.chat("I am Ann.", model="agent", session="s1")
    project(keys=keys)

    process = start("Refund o1", "--session", "s1")
    [waiting] = eventually(lambda: gateway.api("GET", "/api/approvals")["approvals"])
    eventually(lambda: f"POST /api/approvals/{waiting['id']}" in (tmp_path / "steps").read_text())
    gateway.api("POST", f"/api/approvals/{waiting['id']}", {"approve": True})

    assert (process.communicate()[0], process.returncode) == ("Done.\n", 0)
    assert (tmp_path / "refunded").read_text() == "o1"
    assert model.last.texts[1:4] == ["I am Ann.", "Hello, Ann.", "Refund o1"]
    assert gateway.entries("s1")[-1]["message"]["content"] == "Done."


def test_an_approval_that_nobody_could_see_is_refused_at_once(project, model, tmp_path):
    model.will(call("refund", order="o1"), say("I may not."))

    done = toolway("run", "Refund o1", cwd=project(sessions={"store": "memory"}), input="y\n")

    assert "sessions.store is memory" in done.stderr
    assert "nobody to ask" in model.last.texts[-1]
    assert not (tmp_path / "refunded").exists()


def test_ctrl_c_ends_it_with_130(project, model, start, tmp_path):
    model.will(call("wait"))
    project()
    process = start("Wait")
    eventually(lambda: "→ wait" in (tmp_path / "steps").read_text())

    process.send_signal(signal.SIGINT)

    assert (process.communicate()[0], process.returncode) == ("", 130)
    assert "Traceback" not in (tmp_path / "steps").read_text()


def test_on_a_terminal_it_shows_text_as_it_comes_and_asks_for_approval(project, model, tty, tmp_path):
    rest = threading.Event()
    model.will((say("Refunding now.") + call("refund", order="o1")).but(until=rest), say("All done."))
    terminal = tty("run", "Refund o1", cwd=project())

    terminal.wait_for("Refunding")
    terminal.press("y\r")  # too early to be an answer
    rest.set()
    terminal.wait_for("Run it?")
    assert not (tmp_path / "refunded").exists()
    terminal.press("y\r")

    assert terminal.exit_code() == 0
    assert (tmp_path / "refunded").read_text() == "o1"
    assert terminal.text.count("All done.") == 1


def test_ctrl_c_at_the_question_runs_nothing(project, model, tty, tmp_path):
    model.will(call("refund", order="o1"))
    terminal = tty("run", "Refund o1", cwd=project())
    terminal.wait_for("Run it?")

    terminal.press(CTRL_C)

    assert terminal.exit_code() == 130
    assert not (tmp_path / "refunded").exists()


def test_the_first_task_finds_all_of_a_new_knowledge_folder(project, model, tmp_path):
    needs.module("sentence_transformers")
    (tmp_path / "knowledge").mkdir()
    (tmp_path / "knowledge/tapir.md").write_text("A tapir has a short trunk.")
    model.will(call("knowledge_search", query="trunk"), say("It is short."))

    done = toolway("run", "How long is a tapir's trunk?", cwd=project())

    assert done.returncode == 0
    assert "A tapir has a short trunk." in model.last.texts[-1]
    assert "Indexing has not finished" not in model.last.texts[-1]


@pytest.mark.timeout(900)
def test_the_local_model_needs_no_configuration(tmp_path):
    for name in REQUIRED_MODULES:
        needs.module(name)

    done = toolway("run", "--local", "--json", "What is 1234 * 5678?", cwd=tmp_path, timeout=800)
    checked = toolway("check", "--local", cwd=tmp_path)

    assert json.loads(done.stdout)["tool_results"][0]["result"]["data"] == 7006652
    assert (checked.returncode, "✓ Local model" in checked.stdout) == (0, True)
