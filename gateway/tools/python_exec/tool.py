"""The `python_exec` tool."""

import logging
import stat
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gateway.common.heavy import off_loop
from gateway.common.tasks import uninterrupted
from gateway.errors import ConfigError
from gateway.tools.files import Workspace, WorkspaceError
from gateway.tools.files.pages import most_that_fit
from gateway.tools.files.workspace import MAX_DEPTH, MAX_ENTRIES, Usage
from gateway.tools.process import Command, ProcessOutcome, supervise
from gateway.tools.python_exec import bridge
from gateway.tools.python_exec.check import check
from gateway.tools.python_exec.sandboxes import Bubblewrap, Monty, UnusableSandboxError
from gateway.tools.python_exec.settings import PythonExecSettings
from gateway.tools.python_exec.slots import Slots
from gateway.tools.python_exec.unlinked import unlinked_bytes
from gateway.toolspec import Attachment, Host, Tool, ToolContext, ToolError, ToolResult, in_thread

log = logging.getLogger("toolway")

MAX_CODE_CHARS = 200_000
_CHECKED_IN_PLACE_CHARS = 10_000
_DESCRIPTION = (
    "Run Python in the workspace; get what it prints and the images it saves. Files last, variables do not. No network."
)
_TOOLS = (
    " For many calls or large results, call your other tools in code: `tools.NAME(**arguments)`, or at once "
    "`tools.gather([(name, arguments)])`."
)
_MOST_FILES = 100


class PythonExec(Tool):
    name = "python_exec"
    after_untrusted = "allow"  # its effects stay in the workspace, and each call that it makes is checked
    description = _DESCRIPTION
    parameters = {
        "type": "object",
        "properties": {"code": {"type": "string"}},
        "required": ["code"],
        "additionalProperties": False,
    }

    def __init__(self, settings: PythonExecSettings, quota_bytes: int) -> None:
        self.settings = settings
        self.calls_tools = settings.max_tool_calls > 0
        self._quota_bytes = quota_bytes
        self._sandbox: Bubblewrap | Monty | None = None
        self._slots = Slots(settings.max_concurrent, settings.max_waiting)

    async def start(self) -> None:
        await self._choose()

    async def execute(self, ctx: ToolContext, code: str) -> ToolResult:
        if ctx.workspace == Path():
            raise ToolError("python_exec needs a workspace of its own, not the current folder.")
        if len(code) > MAX_CODE_CHARS:
            raise ToolError(f"The code is over {MAX_CODE_CHARS:,} characters. Put its data in a file.")
        code = code.removeprefix("\ufeff")
        if self.settings.ast_check:
            await self._check(code, ctx.key)
        sandbox = self._sandbox or await self._choose()
        workspace = Workspace(ctx.workspace, self._quota_bytes)
        outcome = ProcessOutcome()
        ctx.host.printed = lambda: _shorten(outcome.stdout.decode(errors="replace"), ctx.max_chars // 2)
        async with self._slots.taken(ctx.key) as step_aside:
            ctx.host.before_waiting = step_aside
            before = await in_thread(lambda: _versions(workspace))
            await self._run(sandbox, workspace, code, ctx.host, outcome)
        data = self._report(outcome, ctx.max_chars)
        after = await in_thread(lambda: _versions(workspace))
        made = [path for path, version in after.items() if before.get(path) != version]
        return ToolResult(data=data, attachments=[Attachment(path=path) for path in made[:_MOST_FILES]])

    async def _check(self, code: str, key: str) -> None:
        """No other thread runs while Python parses, so long code is checked in a process of its own."""
        if len(code) <= _CHECKED_IN_PLACE_CHARS:
            await off_loop(lambda: check(code))
            return
        command = Command.python(str(Path(__file__).with_name("check.py")))
        async with self._slots.taken(key):
            outcome = await supervise(command, _as_line(code), memory_mb=1024, max_output_bytes=100_000)
        if outcome.stdout or outcome.status:
            raise ToolError(outcome.stdout.decode() or "The code is too complex to check. Put its data in a file.")

    async def _choose(self) -> Bubblewrap | Monty:
        failures = []
        for kind in (Bubblewrap, Monty):
            if self.settings.sandbox in ("auto", kind.name):
                try:
                    sandbox = kind(self.settings)
                    await self._try(sandbox)
                except (UnusableSandboxError, OSError) as error:
                    failures.append(f"{kind.name} cannot work here: {error}")
                    continue
                log.info("python_exec runs in %s%s", sandbox.name, "".join(f" ({failure})" for failure in failures))
                tools = _TOOLS if self.calls_tools else ""
                self._sandbox = sandbox
                self.description = f"{_DESCRIPTION}{tools} {sandbox.abilities}"
                return sandbox
        raise ConfigError(
            f"tools.python_exec.sandbox is {self.settings.sandbox}, but {', and '.join(failures)}. "
            "Mend that, choose another sandbox, or set tools.python_exec.enabled to false."
        )

    async def _try(self, sandbox: Bubblewrap | Monty) -> None:
        """Whether a sandbox works depends on the kernel, the container and the user, so only running it can tell."""
        outcome = ProcessOutcome()
        with tempfile.TemporaryDirectory() as folder:
            await self._run(sandbox, Workspace(Path(folder), self._quota_bytes), "", Host(), outcome)
        if outcome.status:
            raise UnusableSandboxError(outcome.stderr.decode(errors="replace").strip().rpartition("\n")[2])

    async def _run(
        self, sandbox: Bubblewrap | Monty, workspace: Workspace, code: str, host: Host, outcome: ProcessOutcome
    ) -> None:
        loan = ExitStack()

        def prepare() -> Usage:
            _reopen(workspace.root)
            loan.enter_context(sandbox.lend(workspace))
            return workspace.usage()

        try:
            before = await uninterrupted(in_thread(prepare))
            lending_host = _LendingHost(host, sandbox, workspace)
            async with bridge.serving(lending_host, self.name, self.settings.max_tool_calls) as line:
                await self._supervise(sandbox, workspace, code, before, line, outcome)
        finally:
            await uninterrupted(in_thread(loan.close))

    async def _supervise(
        self,
        sandbox: Bubblewrap | Monty,
        workspace: Workspace,
        code: str,
        before: Usage,
        line: int,
        outcome: ProcessOutcome,
    ) -> None:
        room = workspace.quota_bytes - before.size
        # The largest file may be written anew. In a workspace that is over its quota, code can only delete.
        file_bytes = 0 if room < 0 or before.opaque else room + before.largest
        objection = _quota_check(workspace, before, file_bytes)
        with sandbox.command(workspace, file_bytes, line) as command:
            await supervise(
                command,
                _as_line(code),
                memory_mb=self.settings.memory_mb,
                max_output_bytes=self.settings.max_output_bytes,
                objection=objection,
                outcome=outcome,
            )
        _reopen(workspace.root)
        outcome.stopped = outcome.stopped or await in_thread(lambda: objection([]))

    def _report(self, outcome: ProcessOutcome, max_chars: int) -> dict[str, str]:
        stdout = outcome.stdout.decode(errors="replace")
        stderr = outcome.stderr.decode(errors="replace")
        failure = self._failure(outcome, stderr)

        def page(n: int) -> dict[str, str]:
            if failure:
                return {"error": "\n".join(filter(None, [failure, _shorten(stdout, n), _shorten(stderr, n)]))}
            return {"stdout": _shorten(stdout, n)} | ({"stderr": _shorten(stderr, n)} if stderr else {})

        report = page(most_that_fit(min(max(len(stdout), len(stderr)), max_chars), page, max_chars))
        if failure:
            raise ToolError(report["error"])
        return report

    def _failure(self, outcome: ProcessOutcome, stderr: str) -> str | None:
        if outcome.stopped:
            return f"The code was stopped: {outcome.stopped}."
        if not outcome.status:
            return None
        last_line = stderr.strip().rpartition("\n")[2]
        if "MemoryError" in last_line:
            return f"The code needed more than {self.settings.memory_mb} MiB of memory (memory_mb)."
        if "File too large" in last_line or "disk write limit" in last_line:
            return f"The code wrote past the workspace's quota of {self._quota_bytes:,} bytes."
        if last_line.startswith(("BlockingIOError", "RuntimeError: can't start new thread")):
            return f"The code may have {self.settings.max_processes} processes and threads (max_processes)."
        return f"The code failed, with exit status {outcome.status}."


class _LendingHost(Host):
    """A file that another tool saves for the code belongs to the gateway's user, so the code is lent it too."""

    def __init__(self, host: Host, sandbox: Bubblewrap | Monty, workspace: Workspace) -> None:
        self._host = host
        self._sandbox = sandbox
        self._workspace = workspace

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        result = await self._host.call_tool(name, arguments)
        if result.attachments:
            await uninterrupted(in_thread(self._lend))
        return result

    def _lend(self) -> None:
        with suppress(WorkspaceError, OSError), self._sandbox.lend(self._workspace):
            pass  # nothing is given back while the code's own loan lasts


def _as_line(code: str) -> bytes:
    return code.encode(errors="replace").hex().encode()


def _versions(workspace: Workspace) -> dict[str, tuple[int, int, int]]:
    """Of each file that a user would want: not the hidden ones, nor those whose names cannot be written down."""
    versions = {}
    with suppress(WorkspaceError):
        for entry in islice(workspace.walk(), 2 * MAX_ENTRIES):
            path = "/".join(entry.parts)
            status = entry.status
            if stat.S_ISREG(status.st_mode) and path.isprintable() and "/." not in f"/{path}":
                versions[path] = status.st_ino, status.st_size, status.st_mtime_ns
    return versions


def _reopen(root: Path) -> None:
    """Code can take away the permissions of the workspace itself, which would lock later calls out."""
    mode = root.stat().st_mode
    if mode & 0o700 != 0o700:
        root.chmod(mode | 0o700)


def _quota_check(workspace: Workspace, before: Usage, file_bytes: int) -> Callable[[list[int]], str | None]:
    def objection(processes: list[int]) -> str | None:
        # This comes first, so that a file that is deleted between the two is missed once, and never counted twice.
        unlinked = unlinked_bytes(processes, file_bytes)
        try:
            now = workspace.usage()
        except WorkspaceError:
            return "it made the workspace unreadable"
        if now.size > max(before.size, workspace.quota_bytes):
            return f"it filled the workspace past its quota of {workspace.quota_bytes:,} bytes, so delete something"
        if now.size + unlinked > max(before.size, workspace.quota_bytes):
            return f"its temporary files took the workspace past its quota of {workspace.quota_bytes:,} bytes"
        if now.entries > max(before.entries, MAX_ENTRIES):
            return f"it filled the workspace past {MAX_ENTRIES:,} files and folders, so delete some"
        if now.opaque and not before.opaque:
            return f"it made a folder that is unreadable or more than {MAX_DEPTH} deep, so delete that"
        return None

    return objection


def _shorten(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    head = length // 2
    notice = f"[{len(text) - length:,} characters left out: write long output to a file, and read that]"
    return f"{text[:head]}\n{notice}\n{text[len(text) - (length - head) :]}"
