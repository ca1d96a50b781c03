"""A client's tools and `tool_choice`. Every kind of its own becomes a plain function, which any model can call."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.core.ask import HostedTool
from gateway.core.decoding import convert
from gateway.dialects.asking import Translation, invalid, legal_name, named

_SERVED_BY = {"web_search": "web_search", "code_interpreter": "python_exec", "file_search": "knowledge_search"}
_HONOURED = ("type", "vector_store_ids", "server_label", "server_description", "allowed_tools", "require_approval")
_SECRET = ("authorization", "headers")


class _Tool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = []
    namespace: str | None = None
    server_label: str | None = None
    allowed_tools: list[str] | dict[str, Any] | None = None
    require_approval: Any = None
    vector_store_ids: list[str] | None = None
    external_web_access: bool | None = None


class _Allowed(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class ClientTool(Struct, array_like=True):
    """How a call goes back to the client."""

    name: str
    namespace: str | None
    is_custom: bool


def flat_name(namespace: str | None, name: str) -> str:
    return legal_name(f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name)


def echoed(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool as a response repeats it."""
    required = dict.fromkeys(("description", "parameters", "strict")) if tool.get("type") == "function" else {}
    echo = required | tool
    for name in _SECRET:
        echo.pop(name, None)
    return echo


class RequestTools:
    def __init__(self, translation: Translation) -> None:
        self.theirs: dict[str, ClientTool] = {}
        """By the name that the model is given."""
        self.collections: list[str] | None = None
        self._translation = translation

    def add(self, given: list[dict[str, Any]], within: str, namespace: str | None = None) -> None:
        for index, fields in enumerate(given):
            param = f"{within}[{index}]"
            tool = convert(fields, _Tool, param)
            if tool.type not in ("function", "custom", "namespace"):
                self._add_hosted(tool, fields, param)
            elif not tool.name:
                raise invalid(f"{param}.name", "is missing")
            elif tool.type == "namespace":
                self.add(tool.tools, f"{param}.tools", tool.name)
            else:
                self._add_own(tool, ClientTool(tool.name, namespace, tool.type == "custom"), param)

    def choose(self, choice: Any) -> None:
        translation = self._translation
        if choice is None:
            return
        if isinstance(choice, str):
            translation.add(tool_choice=convert(choice, Literal["auto", "none", "required"], "tool_choice"))  # type: ignore[arg-type]
        elif choice.get("type") == "allowed_tools":
            allowed = convert(choice, _Allowed, "tool_choice")
            tools = [named(name) for each in allowed.tools for name in self._names_for(each)]
            translation.add(
                tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}
            )
        else:
            self._force(convert(choice, _Tool, "tool_choice"))

    def _add_own(self, tool: _Tool, theirs: ClientTool, param: str) -> None:
        name = flat_name(theirs.namespace, theirs.name)
        if name in self.theirs:
            raise invalid(f"{param}.name", "is the name of an earlier tool")
        self.theirs[name] = theirs
        if not theirs.is_custom:
            self._translation.add_function(name, tool.description, tool.parameters, tool.strict)
            return
        described = "The tool's whole input, as plain text."
        if grammar := (tool.format or {}).get("definition"):
            described += f" It must follow this grammar:\n{grammar}"
            self._translation.ignored.append(f"{param}.format")  # the model is told of it, but is not held to it
        parameters = {"type": "object", "properties": {"input": {"type": "string", "description": described}}}
        self._translation.add_function(name, tool.description, parameters | {"required": ["input"]})

    def _add_hosted(self, tool: _Tool, fields: dict[str, Any], param: str) -> None:
        label, names = _label(tool), _served_by(tool)
        if not names or tool.external_web_access is False:  # ours has only the live web
            self._translation.ignored.append(label)
            return
        if tool.require_approval not in (None, "never"):
            raise invalid(
                f"{param}.require_approval", "must be 'never'. The gateway's own settings say what needs approval"
            )
        self._translation.hosted.append(HostedTool(label, names))
        if tool.vector_store_ids is not None:
            self.collections = [*(self.collections or ()), *tool.vector_store_ids]
        unread = [
            name for name, value in fields.items() if name not in _HONOURED and value not in (None, {"type": "auto"})
        ]
        self._translation.ignored += [f"{param}.{name[:50]}" for name in unread if name != "external_web_access"]

    def _names_for(self, chosen: _Tool) -> list[str]:
        if chosen.type not in ("function", "custom", "namespace"):
            return _served_by(chosen)
        if chosen.type == "namespace":
            names = [name for name, each in self.theirs.items() if each.namespace == chosen.name]
        else:
            alike = {name: each for name, each in self.theirs.items() if each.name == chosen.name}
            names = [name for name, each in alike.items() if each.namespace == chosen.namespace] or list(alike)
        return names or [chosen.name or ""]  # it may be one of the gateway's

    def _force(self, chosen: _Tool) -> None:
        if chosen.type in ("function", "custom"):
            self._translation.choose(self._names_for(chosen)[0])
            return
        self._translation.force(_label(chosen))
        tools = list(map(named, _served_by(chosen)))
        if chosen.type == "mcp" and not chosen.name:
            self._translation.add(
                tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}
            )
        else:
            self._translation.add(tool_choice=tools[0])


def _label(tool: _Tool) -> str:
    if tool.type == "mcp":
        return f"mcp:{(tool.server_label or '')[:100]}"
    return "web_search" if tool.type.startswith("web_search") else tool.type[:50]


def _served_by(tool: _Tool) -> list[str]:
    """Names or globs of the gateway's tools."""
    if tool.type != "mcp":
        return [_SERVED_BY[label]] if (label := _label(tool)) in _SERVED_BY else []
    if not tool.server_label or legal_name(tool.server_label) != tool.server_label:
        return []
    allowed = [tool.name] if tool.name else tool.allowed_tools
    if isinstance(allowed, dict):  # a filter by `read_only` is one that we cannot apply, so it lets nothing through
        allowed = [] if allowed.get("read_only") else convert(allowed.get("tool_names"), list[str] | None, "tools")  # type: ignore[arg-type]
    if allowed is None:
        return [f"{tool.server_label}__*"]
    return [legal_name(f"{tool.server_label}__{name}") for name in allowed]


def read_client_tools(kept: Any) -> dict[str, ClientTool]:
    return msgspec.convert(kept or {}, dict[str, ClientTool])
