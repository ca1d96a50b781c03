"""The code in docs/start/clients.md, run as it stands but for the gateway's address."""

import json
import re
import subprocess
import sys
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt

from tests.support import needs
from tests.support.gateways import assistant, clean_environment, user
from tests.support.model import call, say
from tests.support.node import node_folder

ADDRESS = "http://127.0.0.1:8000"
FOLLOW_UP = "And half of that?"
COMMANDS = {"sh": ["sh", "-e"], "python": [sys.executable], "js": ["node", "--input-type=module"]}


def read_snippets():
    heading = None
    for previous, token in pairwise(MarkdownIt().parse((needs.ROOT / "docs/start/clients.md").read_text("utf-8"))):
        if previous.type == "heading_open":
            heading = token.content
        elif token.type == "fence":
            yield heading, token.info, token.content


SNIPPETS = list(read_snippets())


def reckon(request):
    """A model that gets the answer only from the tools: the client's `price` where there is one, then `calculator`.

    For the follow-up it needs its earlier answer.
    """
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    if request.texts[-1] == FOLLOW_UP:
        said = next(each for each in reversed(request.texts) if str(each).startswith("Answer:"))
        return call("calculator", expression=f"{said.removeprefix('Answer:')} // 2")
    if FOLLOW_UP in request.texts:
        return say(f"Half:{results[-1]}")
    price = 5678
    if "price" in request.tool_names:
        if not results:
            return call("price", item="A1")
        price = json.loads(results.pop(0))["price"]
    if not results:
        return call("calculator", expression=f"1234 * {price}")
    return say(f'{{"product": {results[0]}}}' if "response_format" in request else f"Answer:{results[0]}")


def run(language, code, folder):
    if language == "sh":
        needs.program("curl")
    command = COMMANDS[language]
    cwd = node_folder() if language == "js" else folder
    return subprocess.run(command, input=code, cwd=cwd, env=clean_environment(), capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "code"),
    [pytest.param(language, code, id=heading) for heading, language, code in SNIPPETS if language in COMMANDS],
)
def test_snippet_prints_what_the_calculator_worked_out(gateway, model, tmp_path, language, code):
    model.always(reckon)
    assert ADDRESS in code

    done = run(language, code.replace(ADDRESS, gateway.url), tmp_path)

    assert (done.returncode, done.stderr) == (0, "")
    assert "Answer:7006652" in done.stdout
    if FOLLOW_UP in code:
        *_, last = (each for each in model.requests if FOLLOW_UP in each.texts)
        assert ("Half:3503326" in done.stdout, model.requests[0]["stream"]) == (True, True)
        assert last.roles[1:] == ["user", *["assistant", "tool"] * 2, "assistant", "user", "assistant", "tool"]
    if ".parse(" in code:
        assert re.search("product(=|: )7006652", done.stdout)
    if '["calculator"]' in code:
        assert set(model.requests[0].tool_names) - {"price"} == {"calculator"}


@pytest.mark.slow
@pytest.mark.parametrize("client", ["pydantic-ai", "Anthropic SDK", "LangChain"])
def test_a_snippet_that_has_a_fourth_setting_works_without_it(gateway, model, tmp_path, client):
    model.always(reckon)
    [code] = (code for heading, _, code in SNIPPETS if heading == client)
    plain = re.sub(r",\s+(model_settings|default_headers|extra_body)={.*}", "", code)

    done = run("python", plain.replace(ADDRESS, gateway.url), tmp_path)

    assert (plain != code, done.stderr, "Half:3503326" in done.stdout) == (True, "", True)


def open_webui_headers(**values):
    """As Open WebUI fills them in: a placeholder with no value is left empty."""
    [template] = (code for heading, _, code in SNIPPETS if heading == "Open WebUI")
    return json.loads(re.sub(r"{{(\w+)}}", lambda found: values.get(found[1], ""), template))


def test_open_webuis_headers_keep_tool_steps_and_leave_titles_out(gateway, model):
    chat = {"CHAT_ID": "chat-1", "USER_ID": "ada"}
    model.will(call("calculator", expression="6*7"), say("It is 42."), say("Arithmetic"), say("From the calculator."))

    gateway.chat("6*7?", model="agent", stream=True, headers=open_webui_headers(**chat))
    gateway.chat("Make a title", model="agent", headers=open_webui_headers(**chat, TASK="title_generation"))
    follow_up = [user("6*7?"), assistant("It is 42."), user("How do you know?")]
    gateway.chat(follow_up, model="agent", stream=True, headers=open_webui_headers(**chat))

    assert (model.requests[2].texts, model.requests[2].tool_names) == (["Make a title"], [])
    assert model.last.roles == ["system", "user", "assistant", "tool", "assistant", "user"]


def test_open_webuis_headers_let_the_first_message_be_edited(gateway, model):
    model.will(say("Hello, Ada."), say("Hello, Grace."))

    for text in ("I am Ada", "I am Grace"):
        gateway.chat(text, model="agent", headers=open_webui_headers(CHAT_ID="chat-1"))

    assert model.last.texts[1:] == ["I am Grace"]
