"""Running a child process under limits, and killing it with all that it started."""

import asyncio
import os
import selectors
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from subprocess import PIPE, Popen
from typing import cast

from gateway.toolspec import in_thread

_WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str]
    descriptors: Sequence[int] = ()

    @classmethod
    def python(cls, *arguments: str, descriptors: Sequence[int] = ()) -> "Command":
        """This interpreter, finding the modules that we find, with nothing else of our environment."""
        folders = [*(Path(entry).absolute() for entry in sys.path if entry), Path(__file__).parents[2]]
        environment = {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            environment["LD_LIBRARY_PATH"] = libraries
        return cls([sys.executable, "-P", "-X", "utf8", *arguments], environment, descriptors)


@dataclass
class ProcessOutcome:
    status: int = 0
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    stopped: str | None = None
    """The limit that it passed, as the end of a sentence."""


async def supervise(
    command: Command,
    request: bytes,
    *,
    memory_mb: int,
    max_output_bytes: int,
    objection: Callable[[list[int]], str | None] = lambda processes: None,
    outcome: ProcessOutcome | None = None,
) -> ProcessOutcome:
    """Run a command, with `request` as one line on its input.

    `objection` blocks, and is asked as the command runs. It is given the ids of the command's processes.
    An `outcome` that is given fills as the command runs, so it can be read even if this is cancelled.
    The input stays open, so a child can learn from its end that the gateway has died.
    """
    # Not the event loop's own subprocesses: uvloop's inherit every inheritable descriptor, such as a listening socket.
    process = Popen(  # noqa: ASYNC220
        command.arguments,
        env=command.environment,
        pass_fds=command.descriptors,
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        bufsize=0,
        cwd="/",
        start_new_session=True,
    )

    def passed_limit() -> str | None:
        family = _resident_bytes(process.pid)
        if sum(family.values()) > memory_mb << 20:
            return f"it used more than {memory_mb} MiB of memory (memory_mb)"
        return objection(list(family))

    watching = asyncio.ensure_future(
        in_thread(lambda: _watch(process, request, max_output_bytes, passed_limit, outcome or ProcessOutcome()))
    )
    try:
        return await asyncio.shield(watching)
    except asyncio.CancelledError:
        _kill(process)
        await asyncio.wait([watching], timeout=5)
        raise


def _watch(
    process: Popen[bytes],
    request: bytes,
    max_output_bytes: int,
    passed_limit: Callable[[], str | None],
    outcome: ProcessOutcome,
) -> ProcessOutcome:
    """Read the output to its end, which comes only when the last process that could write it is gone."""
    stdin, stdout, stderr = cast(tuple[FileIO, ...], (process.stdin, process.stdout, process.stderr))
    next_check = time.monotonic() + _WATCH_SECONDS
    with process, selectors.DefaultSelector() as selector:
        try:
            with suppress(BrokenPipeError):
                stdin.write(request + b"\n")
            selector.register(stdout, selectors.EVENT_READ, outcome.stdout)
            selector.register(stderr, selectors.EVENT_READ, outcome.stderr)
            while selector.get_map():
                for key, _ in selector.select(_WATCH_SECONDS):
                    room = max_output_bytes - len(outcome.stdout) - len(outcome.stderr)
                    chunk = os.read(key.fd, 1 << 16)
                    if not chunk:
                        selector.unregister(key.fileobj)
                    key.data.extend(chunk[:room])
                    if len(chunk) > room:
                        outcome.stopped = f"it printed more than {max_output_bytes:,} bytes (max_output_bytes)"
                if not outcome.stopped and time.monotonic() > next_check:
                    outcome.stopped = passed_limit()
                    next_check = time.monotonic() + _WATCH_SECONDS
                if outcome.stopped:
                    _kill(process)
        finally:
            _kill(process)
    outcome.status = process.returncode
    return outcome


def _kill(process: Popen[bytes]) -> None:
    if process.returncode is None:  # until we have waited for it, its number cannot be another's
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _resident_bytes(root: int) -> dict[int, int]:
    """The memory of a process and of each of its descendants, by id. It is 0 where there is no /proc."""
    children = defaultdict(list)
    pages = {}
    for file in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            fields = (file / "stat").read_bytes().rpartition(b")")[2].split()
            pages[int(file.name)] = int(fields[21])
            children[int(fields[1])].append(int(file.name))
    family = [root]
    for parent in family:
        family += children.pop(parent, [])
    return {member: pages.get(member, 0) * os.sysconf("SC_PAGE_SIZE") for member in family}
