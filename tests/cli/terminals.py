"""The command on a real pseudo-terminal, read as a person would read it: from an emulated screen."""

import sys
from contextlib import suppress

import pexpect
import pyte

from tests.support.background import eventually
from tests.support.gateways import clean_environment

CTRL_C, CTRL_D, UP, LEFT = "\x03", "\x04", "\x1b[A", "\x1b[D"

SHOP = '''
import asyncio
from gateway import tool

@tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    open("refunded", "a").write(order)
    return "refunded"

@tool()
async def echo(text: str) -> str:
    """Say it back."""
    print("echoing")
    return text

@tool()
async def wait() -> None:
    """Take for ever."""
    await asyncio.sleep(600)
'''

ESCAPES = "[bold red]x[/] [/nothing] \x1b]0;title\x07 \x1b[2J \x9b2J \u202e"


class Tty:
    """`raw` is all that the program wrote, and `text` what is on the screen."""

    def __init__(self, *arguments, cwd, env=None):
        self.raw = ""
        self.screen = pyte.Screen(120, 200)
        self.screen.write_process_input = lambda reply: self.process.send(reply)
        self._stream = pyte.Stream(self.screen)
        environment = clean_environment(TERM="xterm-256color", COLUMNS="120", LINES="200", NO_COLOR="", **env or {})
        command = ["-m", "gateway", *arguments]
        self.process = pexpect.spawn(
            sys.executable, command, cwd=cwd, env=environment, encoding="utf-8", dimensions=(200, 120)
        )

    @property
    def text(self):
        self._read()
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def wait_for(self, text):
        self._until(lambda: text in self.text)

    def wait_for_prompt(self):
        self._until(lambda: self.text.endswith("\n>"))

    def press(self, keys):
        self.process.send(keys)

    def enter(self, line):
        """Type at the prompt, and wait until the line has been taken."""
        self.wait_for_prompt()
        row = self.screen.cursor.y
        self.press(f"{line}\r")
        self._until(lambda: self.text and self.screen.cursor.y > row)

    def exit_code(self):
        self._until(lambda: self._read() or not self.process.isalive())
        assert "Traceback" not in self.text
        return self.process.exitstatus

    def close(self):
        self.process.close(force=True)

    def _read(self):
        with suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                self.raw += (data := self.process.read_nonblocking(65536, timeout=0))
                self._stream.feed(data)

    def _until(self, condition):
        try:
            eventually(condition)
        except AssertionError:
            raise AssertionError(f"The screen stayed at:\n{self.text}") from None
