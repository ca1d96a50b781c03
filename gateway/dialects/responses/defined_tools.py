"""Tools whose shape OpenAI defines and that the client runs. Each has its own items, and is a function to the model."""

from typing import Any

import msgspec
from msgspec import Struct

from gateway.core.decoding import convert

Item = dict[str, Any]

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_TIMEOUT = {"type": "integer", "description": "The longest that it may run, in milliseconds."}
_DIFF = (
    "For create_file, every line of the file with + before it. For update_file, hunks that open with a line of @@, "
    "and whose lines begin with a space (context), - (removed) or + (added). No file headers and no line numbers."
)


class _Shell(Struct):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _LocalShell(Struct):
    command: list[str]
    env: dict[str, str] = {}
    timeout_ms: int | None = None
    working_directory: str | None = None


class _Create(Struct, tag="create_file"):
    path: str
    diff: str


class _Update(Struct, tag="update_file"):
    path: str
    diff: str


class _Delete(Struct, tag="delete_file"):
    path: str


class DefinedTool(Struct, frozen=True):
    description: str
    properties: dict[str, Any]
    required: list[str]
    field: str
    """Of its call's item, where the arguments are."""
    shape: Any
    labels: Item = {}
    """What its call's item always has."""

    @property
    def parameters(self) -> dict[str, Any]:
        return {"type": "object", "properties": self.properties, "required": self.required}


DEFINED_TOOLS = {
    "tool_search": DefinedTool(
        "Search for more tools. Those that are found can then be called.",
        {"query": _TEXT},
        ["query"],
        "arguments",
        dict[str, Any],
        {"execution": "client"},
    ),
    "shell": DefinedTool(
        "Run shell commands, one after another.",
        {"commands": _TEXTS, "timeout_ms": _TIMEOUT, "max_output_length": {"type": "integer"}},
        ["commands"],
        "action",
        _Shell,
        {"environment": None},
    ),
    "local_shell": DefinedTool(
        'Run a program. Give it and its arguments apart, as in ["bash", "-c", "ls"].',
        {"command": _TEXTS, "working_directory": _TEXT, "timeout_ms": _TIMEOUT},
        ["command"],
        "action",
        _LocalShell,
    ),
    "apply_patch": DefinedTool(
        "Create, change or delete one file.",
        {
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": {"type": "string", "description": _DIFF},
        },
        ["type", "path"],
        "operation",
        _Create | _Update | _Delete,
    ),
}
"""By the tool's type, which is also the function's name."""


def fields_of_call(kind: str, arguments: dict[str, Any] | None) -> Item | None:
    """None where the model's arguments do not fit the item."""
    tool = DEFINED_TOOLS[kind]
    try:
        given = msgspec.to_builtins(msgspec.convert(arguments, tool.shape, strict=False))
    except msgspec.ValidationError:
        return None
    if kind == "local_shell":
        given["type"] = "exec"
    return {**tool.labels, tool.field: given}


def arguments_in(item: Item, kind: str) -> Any:
    """Those of a call that the client has sent back."""
    given = item.get(DEFINED_TOOLS[kind].field)
    if not isinstance(given, dict):
        return given
    return {name: value for name, value in given.items() if value is not None and (name, value) != ("type", "exec")}


class _Outcome(Struct):
    type: str = "exit"
    exit_code: int | None = None


class _Printed(Struct):
    stdout: str = ""
    stderr: str = ""
    outcome: _Outcome = msgspec.field(default_factory=_Outcome)


def shell_output(given: Any, param: str) -> str:
    sections = []
    for printed in convert(given, list[_Printed], param):
        lines = [printed.stdout]
        if printed.stderr:
            lines += ["[stderr]", printed.stderr]
        if printed.outcome.type == "timeout":
            lines.append("[The command timed out.]")
        else:
            lines.append(f"[Exit code: {printed.outcome.exit_code}]")
        sections.append("\n".join(filter(None, lines)))
    return "\n\n".join(sections)
