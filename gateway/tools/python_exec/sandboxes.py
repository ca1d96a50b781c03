"""The two sandboxes. Each makes the command that runs one piece of code, which it reads from its input.

`line` is the descriptor on which that code calls tools.
"""

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gateway.tools import bubblewrap
from gateway.tools.files import Workspace
from gateway.tools.process import Command
from gateway.tools.python_exec import seccomp
from gateway.tools.python_exec.ownership import Lender, user_of
from gateway.tools.python_exec.settings import PythonExecSettings

_TMP_BYTES = 64 << 20
_WORTH_NAMING = "numpy pandas polars scipy sklearn statsmodels sympy matplotlib seaborn PIL openpyxl bs4 jinja2 yaml"


class UnusableSandboxError(Exception):
    """A sandbox cannot work on this machine."""


@cache
def _client() -> str:
    return Path(__file__).with_name("client.py").read_text()


class Bubblewrap:
    """Full CPython, in namespaces that hold the interpreter, its packages and the workspace."""

    name = "bubblewrap"

    def __init__(self, settings: PythonExecSettings) -> None:
        if sys.platform != "linux" or platform.machine() not in seccomp.MACHINES:
            raise UnusableSandboxError("it needs Linux on x86-64 or AArch64")
        program = shutil.which("bwrap")
        if not program:
            raise UnusableSandboxError("bwrap is not installed")
        self._settings = settings
        self._program = program
        self._lender = Lender()
        self._python = bubblewrap.interpreter()
        self._launcher = Path(__file__).with_name("run_cpython.py").read_text()
        self._packages = bubblewrap.package_folders()

    @property
    def abilities(self) -> str:
        paths = [Path(folder) for folder in self._packages.values()]
        packages = [name for name in _WORTH_NAMING.split() if any((path / name).is_dir() for path in paths)]
        also = f" and {', '.join(packages)}" if packages else ""
        return f"It has the standard library{also}."

    @contextmanager
    def command(self, workspace: Workspace, file_bytes: int, line: int) -> Iterator[Command]:
        if os.geteuid() == 0:
            # Root ignores RLIMIT_NPROC, so the launcher becomes another user. The kernel counts processes by user,
            # and so each workspace has its own.
            user = user_of(workspace)
            processes = self._settings.max_processes
            identity = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            user = os.geteuid()
            processes = self._settings.max_processes + 1  # bubblewrap's own is counted
            identity = ["--unshare-user"]
        rules, writer = os.pipe()
        try:
            with os.fdopen(writer, "wb") as file:
                file.write(seccomp.program(platform.machine()))
            limits = [user, self._settings.memory_mb << 20, processes, file_bytes, line]
            yield Command(
                [
                    *(self._program, *identity, "--die-with-parent", "--seccomp", str(rules)),
                    *bubblewrap.NAMESPACES,
                    *("--hostname", "sandbox", *self._mounts(workspace)),
                    *(str(self._python), "-I", "-S", "-B", "-u", "-X", "utf8", "-c", self._launcher),
                    *map(str, limits),
                    _client(),
                    *self._packages,
                ],
                {
                    "HOME": "/tmp",
                    "LD_LIBRARY_PATH": bubblewrap.library_path(),
                    "MPLBACKEND": "Agg",
                    # Threads and their arenas would use up the limits on processes and on address space.
                    "MALLOC_ARENA_MAX": "1",
                    "OMP_NUM_THREADS": "1",
                    "OPENBLAS_NUM_THREADS": "1",
                },
                [rules, line],
            )
        finally:
            os.close(rules)

    def lend(self, workspace: Workspace) -> AbstractContextManager[None]:
        """Lets the code write to the workspace. Entering and leaving it block."""
        return self._lender.lend(workspace) if os.geteuid() == 0 else nullcontext()

    def _mounts(self, workspace: Workspace) -> Iterator[str]:
        yield from ("--perms", "1777", "--size", str(_TMP_BYTES), "--tmpfs", "/tmp")
        yield from bubblewrap.system_mounts()
        for inside, outside in self._packages.items():
            yield from ("--dir", "/packages", "--ro-bind", outside, inside)
        yield from ("--bind", str(workspace.root.resolve()), "/workspace")
        yield from bubblewrap.LAST_MOUNTS


class Monty:
    """A subset of Python, in an interpreter that has no way to reach anything but the folder that it is given."""

    name = "monty"
    abilities = (
        "It is Monty, a subset of Python without `yield`, and can import only asyncio, base64, binascii, bisect, "
        "collections, colorsys, copy, csv, dataclasses, datetime, decimal, fnmatch, functools, hashlib, itertools, "
        "json, keyword, math, os, pathlib, random, re, stat, statistics, sys, time, tomllib, typing, unicodedata."
    )

    def __init__(self, settings: PythonExecSettings) -> None:
        if find_spec("pydantic_monty") is None:
            raise UnusableSandboxError("the package pydantic-monty is not installed")
        self._settings = settings

    @contextmanager
    def command(self, workspace: Workspace, file_bytes: int, line: int) -> Iterator[Command]:
        launcher = Path(__file__).with_name("run_monty.py")
        yield Command.python(
            *map(str, [launcher, workspace.root.resolve(), self._settings.memory_mb << 20, file_bytes, line]),
            _client(),
            descriptors=[line],
        )

    def lend(self, workspace: Workspace) -> AbstractContextManager[None]:
        """Monty writes as the gateway's user."""
        return nullcontext()
