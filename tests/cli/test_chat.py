import threading

import pytest

from tests.cli.terminals import CTRL_C, CTRL_D, ESCAPES, LEFT, UP
from tests.support.background import eventually
from tests.support.gateways import toolway
from tests.support.model import call, fail, say

pytestmark = pytest.mark.slow


def test_a_conversation_has_editing_markdown_commands_and_a_memory(project, model, tty):
    answer = f"It is **bold**, a List<T> and [a link](https://zoo.test). &#x202e;\n\n- one\n  two\n\n{ESCAPES}"
    model.will(say(answer), fail(500, "Overloaded."), say("Again."), say("Afresh."))
    chat = tty("chat", "--session", "s1", "--tools", "calculator,refund", cwd=project())

    chat.enter(f"Helo{LEFT}l")
    chat.enter("/tools")
    chat.enter("/nonsense")
    chat.enter("/etc/hosts is what?")
    chat.enter(UP)
    chat.enter("/reset")
    chat.enter("Who am I?")
    chat.wait_for_prompt()
    chat.press(CTRL_D)

    assert chat.exit_code() == 0
    assert "It is bold, a List<T> and a link (https://zoo.test). \\u202e\n\n • one\n   two\n" in chat.text
    assert "[bold red]x[/] [/nothing] \\u001b]0;title" in chat.text
    assert not any(escape in chat.raw for escape in ("\x1b]", "\x1b[2J", "\x9b", "\u202e"))
    assert "(needs approval) Refund an order." in chat.text
    assert "file_read" not in chat.text
    assert "There is no command /nonsense" in chat.text
    assert "Overloaded." in chat.text
    assert chat.text.endswith("--session s1")
    assert model.requests[2].texts[1:] == ["Hello", answer, "/etc/hosts is what?"]
    assert model.requests[3].texts[1:] == ["Who am I?"]


def test_ctrl_c_stops_the_turn_wherever_it_is_and_never_the_program(project, model, tty, tmp_path):
    model.will(
        say("Endless story").but(until=threading.Event()), call("wait"), call("refund", order="o1"), say("Here.")
    )
    chat = tty("chat", cwd=project())

    for message, sign in (("Tell", "Endless"), ("Wait", "→ wait"), ("Refund", "Run it?")):
        chat.enter(message)
        chat.wait_for(sign)
        chat.press(CTRL_C)
    chat.wait_for_prompt()
    chat.press(f"never sent{CTRL_C}")
    chat.wait_for("> never sent\nCtrl-D leaves.")
    chat.enter("Still there?")
    chat.enter("/exit")

    assert chat.exit_code() == 0
    assert chat.text.count("Stopped.") == 3
    assert "Here." in chat.text
    assert eventually(lambda: model.requests[0].abandoned)
    assert not (tmp_path / "refunded").exists()


def test_approvals_are_asked_in_place_one_after_another(project, model, tty, tmp_path):
    model.will(call("refund", order="o1"), call("refund", order="o2") + call("refund", order="o2"), say("Over."))
    chat = tty("chat", cwd=project())

    chat.enter("Refund them")
    for asked, answer in enumerate(["Too dear", "yes", ""], 1):
        eventually(lambda asked=asked: chat.text.count("Run it?") == asked)
        chat.press(f"{answer}\r")
    chat.wait_for("Over.")

    assert "refund needs your approval.\n  order:\n    o1\n" in chat.text
    assert "Too dear" in model.requests[1].texts[-1]
    assert (tmp_path / "refunded").read_text() == "o2"


def test_the_question_is_withdrawn_when_somebody_else_decides(project, serve, model, tty):
    gateway = serve()
    model.will(call("refund", order="o1"), say("Refused."))
    chat = tty("chat", cwd=project())
    chat.enter("Refund o1")
    chat.wait_for("Run it?")

    [waiting] = gateway.api("GET", "/api/approvals")["approvals"]
    gateway.api("POST", f"/api/approvals/{waiting['id']}", {"approve": False})

    chat.wait_for_prompt()
    assert "It is no longer waiting." in chat.text
    assert "Refused." in chat.text


def test_piped_lines_are_messages_and_a_failed_turn_shows_in_the_exit_code(project, model):
    model.will(say("**One.**"), fail(400, "No."), say("Three."))

    done = toolway("chat", cwd=project(), input="\ufeffFirst\r\n\r\nSecond\r\nThird")

    assert (done.returncode, done.stdout) == (1, "**One.**\nThree.\n")
    assert model.last.texts[1:] == ["First", "**One.**", "Third"]
