"""A client's tools and `tool_choice`. Those whose shape Anthropic defines and that the client runs become functions."""

import re
from typing import Any, Literal

from msgspec import Struct

from gateway.core.ask import HostedTool
from gateway.core.decoding import convert
from gateway.dialects.asking import Translation, invalid, legal_name
from gateway.dialects.messages.content import ToolChange

_DATE = re.compile(r"_\d{8}\Z")
_SERVED_BY = {"web_search": "web_search", "code_execution": "python_exec"}
_NARROWS_A_SEARCH = ("allowed_domains", "blocked_domains", "max_uses", "user_location")
_PROVIDERS_SEARCHES = {"tool_search_tool_bm25", "tool_search_tool_regex"}


def _text(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _on_files(*commands: str, **more: Any) -> dict[str, Any]:
    properties = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        "path": _text("Of a file, or for view also of a folder."),
        "view_range": {"type": "array", "items": {"type": "integer"}, "description": "For view: first and last line."},
        "file_text": _text("For create: the whole file."),
        "old_str": _text("For str_replace: text that the file has exactly once."),
        "new_str": _text("For str_replace: what takes its place."),
        "insert_line": {"type": "integer", "description": "For insert: the line to insert after, or 0."},
        "insert_text": _text("For insert: the text."),
    }
    return {"type": "object", "properties": properties | more, "required": ["command"]}


_DEFINED = {
    "bash": (
        "Run a command in a bash shell that keeps its state between calls.",
        {"type": "object", "properties": {"command": {"type": "string"}, "restart": {"type": "boolean"}}},
    ),
    "text_editor": ("View, create and edit files.", _on_files()),
    "memory": (
        "Keep notes between conversations, in files under /memories. View that folder before you begin a task.",
        _on_files("delete", "rename", old_path=_text("For rename."), new_path=_text("For rename.")),
    ),
}
"""The description and the schema of each."""
PLACED_TOOLS = {
    *("custom", *_DEFINED, *_SERVED_BY, *_PROVIDERS_SEARCHES),
    *("computer", "computer_toolset", "browser_toolset", "web_fetch", "advisor", "mcp_toolset", "wait"),
}
"""Every type that has been given a place, less its date; the last row is left out. A test holds it against the SDK."""


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


def undated(kind: str) -> str:
    return _DATE.sub("", kind)


def read_tools(
    translation: Translation, given: list[dict[str, Any]], choice: Choice | None, changes: list[ToolChange]
) -> dict[str, str]:
    """Returns the client's names by the model's, where they differ."""
    tools = _Tools(translation)
    for index, fields in enumerate(given):
        tools.add(fields, f"tools[{index}]")
    tools.defer()
    for change in changes:
        tools.change(change)
    if choice:
        tools.choose(choice)
    translation.hide(tools.hidden)
    return tools.names


class _Tools:
    def __init__(self, translation: Translation) -> None:
        self.names: dict[str, str] = {}
        """The client's by the model's, where they differ."""
        self.hidden: set[str] = set()
        self._translation = translation
        self._labels: dict[str, str] = {}
        """Of the provider's tools, by name."""
        self._deferred: set[str] = set()

    def add(self, fields: dict[str, Any], param: str) -> None:
        translation = self._translation
        tool = convert(fields, _Tool, param)
        label = undated(tool.type) if tool.type else "custom"
        if label in _DEFINED:
            tool.name = tool.name or label
            tool.description, tool.input_schema = _DEFINED[label]
        elif label != "custom":
            self._labels[tool.name] = label
            if label in _SERVED_BY:
                translation.hosted.append(HostedTool(label, [_SERVED_BY[label]]))
                translation.ignored += [f"{param}.{name}" for name in _NARROWS_A_SEARCH if fields.get(name)]
            else:
                translation.ignored.append((tool.name or label)[:100])
            return
        if not tool.name or tool.input_schema is None:
            raise invalid(param, "needs a name and an input_schema")
        name = legal_name(tool.name)
        if name != tool.name:
            self.names[name] = tool.name
        translation.add_function(name, tool.description, tool.input_schema, tool.strict)
        if tool.defer_loading:
            self._deferred.add(name)

    def defer(self) -> None:
        """Deferred tools are held back only where one of the client's own could be the search that finds them."""
        has_others = self._deferred < self._translation.tools.keys()
        if self._deferred and has_others and _PROVIDERS_SEARCHES.isdisjoint(self._labels.values()):
            self.hidden |= self._deferred

    def change(self, change: ToolChange) -> None:
        if change.definition:
            self.add(change.definition, "messages.tool.definition")
        name = self._labels.get(change.name) or legal_name(change.name)
        if change.is_offered:
            self.hidden.discard(name)
        else:
            self.hidden.add(name)

    def choose(self, choice: Choice) -> None:
        translation = self._translation
        if choice.type != "tool":
            translation.add(tool_choice="required" if choice.type == "any" else choice.type)
        elif choice.name in self._labels:
            translation.choose(translation.force(self._labels[choice.name]))
        else:
            self.change(ToolChange(choice.name))
            translation.choose(legal_name(choice.name))
        if choice.disable_parallel_tool_use:
            translation.add(parallel_tool_calls=False)
