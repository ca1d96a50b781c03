"""docs/start/guide.md, typed block by block into two shells. Only the ports and the provider are others than it says.

The `.venv` stands for the one that runs the tests, so nothing is installed.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.docs.pages import blocks
from tests.support import needs
from tests.support.background import eventually
from tests.support.browser import button, chromium, expect, new_page  # noqa: F401
from tests.support.gateways import clean_environment
from tests.support.model import call, say
from tests.support.redis_servers import free_ports

pytestmark = pytest.mark.slow

PROVIDER = "https://api.deepseek.com/v1"


class Terminal:
    def __init__(self, folder, name, **variables):
        self._screen = folder / f"{name}.log"
        with self._screen.open("w") as screen:
            self._shell = subprocess.Popen(
                ["bash", "-o", "pipefail"],
                cwd=folder,
                env=clean_environment(MAKEFLAGS="", **variables),  # or `make run` gets the ARGS of `make test-slow`
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
                text=True,
                start_new_session=True,
            )

    def type(self, text, until):
        """Returns what is printed before `until`."""
        start = len(self._screen.read_text())
        print(text, file=self._shell.stdin, flush=True)
        eventually(lambda: until in self._screen.read_text()[start:], 120)
        return self._screen.read_text()[start:].partition(until)[0]

    def run(self, block):
        """The block must succeed, and print what its comments say."""
        printed = self.type(f'{block}echo "status $?" && echo finished', until="finished\n").splitlines()
        assert printed.pop() == "status 0", printed
        if promised := re.findall(r"^# (.*)", block, re.MULTILINE):
            assert printed == promised
        return printed

    def start_gateway(self, block):
        """A trap lets the shell outlive Ctrl-C, as a person's does."""
        self.type(f"trap : INT\n{block}", until="ready. Use http")

    def interrupt(self):
        os.killpg(self._shell.pid, signal.SIGINT)
        self.type("echo stopped-by-ctrl-c", until="stopped-by-ctrl-c")

    def close(self):
        with self._shell, suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        print(self._screen.read_text())


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(needs.ROOT / name, tmp_path)
    for name in ("scripts", "examples"):
        shutil.copytree(needs.ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns(".toolway"))
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    for name, command in {"python": f"'{sys.executable}'", "toolway": f"'{sys.executable}' -m gateway"}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (programs / name).chmod(0o755)
    (tmp_path / ".venv/core").touch()
    return tmp_path


def answer(template):
    """The model fills it in from the latest result in its prompt, so it knows only what a tool has said."""

    def reply(request):
        result = [message["content"] for message in request["messages"] if message["role"] == "tool"][-1]
        return say(template.format(json.loads(result)))

    return reply


def get(url, **headers):
    with suppress(httpx.TransportError):
        return httpx.get(url, headers=headers, trust_env=False)


def test_the_guide_works_from_top_to_bottom(clone, model, new_page, expect):  # noqa: F811
    for program in ("make", "curl", "jq"):
        needs.program(program)
    ports = dict(zip(("8000", "8100", "8080"), map(str, free_ports(3)), strict=True))
    gateway, shop, site = (f"http://127.0.0.1:{port}" for port in ports.values())
    guide = (
        re.sub(r"\b8(000|100|080)\b", lambda port: ports[port[0]], block.text).replace(PROVIDER, model.url)
        for block in blocks(needs.ROOT / "docs/start/guide.md", "sh", "yaml")
    )

    with ExitStack() as stack:
        first = Terminal(clone, "first", ARGS=f"--port {ports['8000']}")
        stack.callback(first.close)
        second = Terminal(clone, "second", PIP_NO_INDEX="1", NO_PROXY="*")
        stack.callback(second.close)

        # 1. Start the gateway
        first.start_gateway(next(guide))
        model.will(call("calculator", expression="1234 * 5678"), answer("It is {}."))
        second.run(next(guide))

        # 2. Give an agent your API
        second.run(next(guide))
        (clone / "toolway.yaml").write_text(next(guide))
        eventually(lambda: get(shop))
        first.interrupt()
        first.start_gateway(next(guide))

        # 3. Make keys
        second.run(next(guide))
        [admin_key] = second.run("echo $ADMIN_KEY\n")
        [web_key] = second.run("echo $WEB_KEY\n")
        eventually(lambda: get(f"{gateway}/api/keys", authorization=f"Bearer {web_key}").status_code == 403)
        second.run(next(guide))

        # 4. Hold a conversation
        second.run(next(guide))
        model.will(call("shop__getOrder", order_id="A1"), answer("Order {0[id]} is a {0[item]}."))
        model.will(answer("You paid {0[price]:.0f} euros."))
        second.run(next(guide))

        # 5. Approve a refund
        model.will(call("shop__refundOrder", order_id="A1", body={"amount": 35, "reason": "It leaks."}))
        model.will(answer("I have refunded {0[refunded]:.0f} euros."))
        second.run(next(guide))
        eventually(lambda: get(f"{gateway}/api/approvals", authorization=f"Bearer {admin_key}").json()["approvals"])
        second.run(next(guide))
        assert get(f"{shop}/orders/A1", authorization="Bearer token-of-ann").json()["refunded"] == 0
        second.run(next(guide))
        [response] = second.run("echo $RESPONSE\n")
        get(f"{gateway}/v1/responses/{response}?stream=true", authorization=f"Bearer {web_key}")  # ends with the turn
        second.run(next(guide))

        # 6. See what happened
        page = new_page(f"{gateway}/dashboard/audit")
        page.locator("input[type=password]").fill(admin_key)
        button(page, "Sign in").click()
        expect(page.get_by_role("main")).to_contain_text("shop__refundOrder")

        # 7. Put the chat on the shop's page
        [address] = (line for line in second.run(next(guide)) if "#token=" in line)
        eventually(lambda: get(site))
        model.will(call("shop__getOrder", order_id="B1"), lambda request: say(request.texts[-1]))
        page = new_page(address)
        expect(page.get_by_role("log")).to_contain_text("I have refunded 35 euros.")
        page.get_by_label("Message").fill("What is in order B1?")
        button(page, "Send").click()
        expect(page.get_by_role("log")).to_contain_text("You have no order B1.")

        first.interrupt()
        second.run(next(guide))
        eventually(lambda: not any(map(get, (gateway, shop, site))))

    assert list(guide) == []
    assert not any(b"token-of-ann" in request.raw for request in model.requests)
