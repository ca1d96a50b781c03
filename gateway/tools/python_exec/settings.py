"""The options of `python_exec`."""

from typing import Annotated, Literal

import msgspec


class PythonExecSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    sandbox: Literal["auto", "bubblewrap", "monty"] = "auto"
    """`auto` is bubblewrap where it works, and Monty elsewhere."""
    memory_mb: Annotated[int, msgspec.Meta(ge=64)] = 1024
    """MiB of memory for one call, over all of its processes."""
    max_processes: Annotated[int, msgspec.Meta(ge=1)] = 16
    """Processes and threads of one call. Monty has only one."""
    max_output_bytes: Annotated[int, msgspec.Meta(ge=1)] = 1_048_576
    """Code that prints more than this is stopped."""
    max_concurrent: Annotated[int, msgspec.Meta(ge=1)] = 8
    """Calls that run at once in one worker. Others wait, within their time limit."""
    max_waiting: Annotated[int, msgspec.Meta(ge=1)] = 8
    """Calls of one key, in one worker, whose code has had to wait for a person. They are not among `max_concurrent`."""
    max_tool_calls: Annotated[int, msgspec.Meta(ge=0)] = 200
    """Calls of other tools that one piece of code may make. With 0, it can make none."""
    ast_check: bool = True
    """Refuse dangerous imports, calls and introspection before running. The sandbox holds without it."""
