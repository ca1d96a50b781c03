"""A client's tools and `tool_choice`. Every kind of its own becomes a plain function, which any model can call."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from gateway.core.ask import HostedTool
from gateway.core.decoding import convert
from gateway.dialects.asking import Translation, invalid, legal_name
from gateway.dialects.responses.defined_tools import DEFINED_TOOLS

_SERVED_BY = {"web_search": "web_search", "code_interpreter": "python_exec", "file_search": "knowledge_search"}
_HONOURED = (
    *("type", "vector_store_ids", "external_web_access"),
    *("server_label", "server_description", "allowed_tools", "require_approval"),
)
_UNSET_IN_A_FUNCTION = dict.fromkeys(("description", "parameters", "strict"))
_NAMED = ("function", "custom", "namespace")
PLACED_TOOLS = {
    *(*_NAMED, *DEFINED_TOOLS, *_SERVED_BY, "mcp"),
    *("web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"),
    *("computer", "computer_use_preview", "image_generation", "clock", "programmatic_tool_calling", "video_read"),
}
"""Every type that has been given a place; the last row is left out. A test holds this against OpenAI's SDK."""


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
    defer_loading: bool | None = None
    execution: str | None = None
    environment: Any = None

    @property
    def is_the_clients(self) -> bool:
        if self.type in _NAMED:
            return True
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type == "shell":  # or else it is in a container of the provider's
            return not isinstance(self.environment, dict) or self.environment.get("type") == "local"
        return self.type in DEFINED_TOOLS


class _Change(Struct):
    definition: dict[str, Any] | None = None
    reference: _Tool | None = None


class _Update(Struct):
    replace: list[_Change] | None = None
    add: list[_Change] = []
    remove: list[_Tool] = []


class _ToolFilter(Struct):
    tool_names: list[str] = []


class _ApprovalFilter(Struct):
    never: _ToolFilter | None = None


class _Allowed(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class ClientTool(Struct, array_like=True):
    """How a call goes back to the client."""

    name: str
    namespace: str | None = None
    is_custom: bool = False
    is_defined: bool = False
    """It is one of the `DEFINED_TOOLS`."""


def flat_name(namespace: str | None, name: str) -> str:
    return legal_name(f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name)


def names_of(given: Any, within: str) -> list[str]:
    """As the model knows them."""
    return [flat_name(namespace, tool.name or tool.type) for tool, namespace, _, _ in _flattened(given, within)]


def _flattened(
    given: Any, within: str, namespace: str | None = None
) -> Iterator[tuple[_Tool, str | None, dict[str, Any], str]]:
    """Each tool, with its namespace, its fields, and its place in the request."""
    for index, tool in enumerate(convert(given, list[_Tool], within)):
        param = f"{within}[{index}]"
        if not tool.name and tool.type in _NAMED:
            raise invalid(f"{param}.name", "is missing")
        if tool.type == "namespace":
            yield from _flattened(tool.tools, f"{param}.tools", tool.name)
        else:
            yield tool, namespace, given[index], param


def echoed(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool as a response repeats it, which is without its secrets."""
    echo = _UNSET_IN_A_FUNCTION | tool if tool.get("type") == "function" else dict(tool)
    echo.pop("authorization", None)
    echo.pop("headers", None)
    return echo


class RequestTools:
    collections: list[str] | None = None

    def __init__(self, translation: Translation) -> None:
        self.theirs: dict[str, ClientTool] = {}
        """By the name that the model is given."""
        self.server_labels: list[str] = []
        self._translation = translation
        self._deferred: set[str] = set()
        self._removed: set[str] = set()

    def declare(self, given: Any, within: str) -> None:
        """The request's own list, in which no name may come twice."""
        for tool, namespace, fields, param in _flattened(given, within):
            if not tool.is_the_clients:
                self._add_hosted(tool, fields, param)
                continue
            name = flat_name(namespace, tool.name or tool.type)
            if name in self.theirs:
                raise invalid(f"{param}.name", "is the name of an earlier tool")
            self._add_own(name, tool, namespace, param)
            if tool.defer_loading:
                self._deferred.add(name)

    def load(self, given: Any, within: str) -> None:
        """Tools that an item brings. One that comes again keeps its place, and takes the newer definition."""
        for tool, namespace, fields, param in _flattened(given, within):
            if not tool.is_the_clients:
                self._add_hosted(tool, fields, param)
                continue
            name = flat_name(namespace, tool.name or tool.type)
            self._add_own(name, tool, namespace, param)
            self._deferred.discard(name)
            self._removed.discard(name)

    def update(self, given: Any, within: str) -> None:
        """The `tools` of a `configuration_update`."""
        update = convert(given, _Update, within)
        if update.replace is not None:
            self._removed = {*self.theirs, *(each.label for each in self._translation.hosted)}
        for reference in update.remove:
            self._removed.update(self._meant_by(reference))
        for change in [*(update.replace or ()), *update.add]:
            if change.definition:
                self.load([change.definition], within)
            elif change.reference:
                self._removed.difference_update(self._meant_by(change.reference))

    def settle(self) -> None:
        """Once all have been read. Deferred tools are held back only where the model has a search that finds them."""
        hidden = self._removed
        if "tool_search" in self.theirs:
            hidden = hidden | self._deferred
        self._translation.hide(hidden)

    def _meant_by(self, reference: _Tool) -> list[str]:
        if reference.type in _NAMED or reference.type in self.theirs:
            return self._names_for(reference)
        return [_label(reference)]

    def choose(self, choice: str | dict[str, Any]) -> None:
        if isinstance(choice, str):
            self._translation.add(tool_choice=convert(choice, Literal["auto", "none", "required"], "tool_choice"))  # type: ignore[arg-type]
        elif choice.get("type") == "allowed_tools":
            allowed = convert(choice, _Allowed, "tool_choice")
            self._translation.allow([name for each in allowed.tools for name in self._names_for(each)], allowed.mode)
        else:
            self._force(convert(choice, _Tool, "tool_choice"))

    def _add_own(self, name: str, tool: _Tool, namespace: str | None, param: str) -> None:
        if tool.type == "function":
            self.theirs[name] = ClientTool(tool.name or "", namespace)
            self._translation.add_function(name, tool.description, tool.parameters, tool.strict)
        elif tool.type == "custom":
            self.theirs[name] = ClientTool(tool.name or "", namespace, is_custom=True)
            self._add_custom(name, tool, param)
        else:
            self.theirs[name] = ClientTool(tool.name or tool.type, namespace, is_defined=True)
            defined = DEFINED_TOOLS[tool.type]
            description = tool.description or defined.description
            self._translation.add_function(name, description, tool.parameters or defined.parameters)

    def _add_custom(self, name: str, tool: _Tool, param: str) -> None:
        described = "The tool's whole input, as plain text."
        if grammar := (tool.format or {}).get("definition"):
            described += f" It must follow this grammar:\n{grammar}"
            self._translation.ignored.append(f"{param}.format")  # the model is told of it, but is not held to it
        parameters = {"type": "object", "properties": {"input": {"type": "string", "description": described}}}
        self._translation.add_function(name, tool.description, parameters | {"required": ["input"]})

    def _add_hosted(self, tool: _Tool, fields: dict[str, Any], param: str) -> None:
        label = _label(tool)
        names = _served_by(tool)
        if tool.type == "mcp" and tool.server_label:
            self.server_labels.append(tool.server_label)
        if not names or tool.external_web_access is False:  # ours has only the live web
            self._translation.ignored.append(label)
            return
        self._translation.hosted.append(HostedTool(label, names, unconfirmed=_unconfirmed(tool, param)))
        self._removed.discard(label)
        if tool.vector_store_ids is not None:
            self.collections = [*(self.collections or ()), *tool.vector_store_ids]
        for name, value in fields.items():
            if name not in _HONOURED and value not in (None, {"type": "auto"}):
                self._translation.ignored.append(f"{param}.{name[:50]}")

    def _names_for(self, chosen: _Tool) -> list[str]:
        if chosen.type in DEFINED_TOOLS and chosen.type in self.theirs:
            return [chosen.type]
        if chosen.type not in _NAMED:
            return _served_by(chosen)
        if chosen.type == "namespace":
            names = [name for name, each in self.theirs.items() if each.namespace == chosen.name]
        else:
            alike = {name: each for name, each in self.theirs.items() if each.name == chosen.name}
            names = [name for name, each in alike.items() if each.namespace == chosen.namespace] or list(alike)
        return names or [chosen.name or ""]  # it may be one of the gateway's

    def _force(self, chosen: _Tool) -> None:
        if chosen.type in ("function", "custom") or (chosen.type in DEFINED_TOOLS and chosen.type in self.theirs):
            name = self._names_for(chosen)[0]
            self._deferred.discard(name)
            self._translation.choose(name)
            return
        self._translation.force(_label(chosen))
        if chosen.type == "mcp" and not chosen.name:
            self._translation.allow(_served_by(chosen), "required")
        else:
            self._translation.choose(_served_by(chosen)[0])


def _label(tool: _Tool) -> str:
    if tool.type == "mcp":
        return f"mcp:{(tool.server_label or '')[:100]}"
    return "web_search" if tool.type.startswith("web_search") else tool.type[:50]


def _served_by(tool: _Tool) -> list[str]:
    """Names or globs of the gateway's tools."""
    if tool.type != "mcp":
        ours = _SERVED_BY.get(_label(tool))
        return [ours] if ours else []
    if not tool.server_label or legal_name(tool.server_label) != tool.server_label:
        return []
    allowed = [tool.name] if tool.name else tool.allowed_tools
    if isinstance(allowed, dict):  # a filter by `read_only` is one that we cannot apply, so it lets nothing through
        allowed = [] if allowed.get("read_only") else convert(allowed.get("tool_names"), list[str] | None, "tools")  # type: ignore[arg-type]
    if allowed is None:
        return [f"{tool.server_label}__*"]
    return [legal_name(f"{tool.server_label}__{name}") for name in allowed]


def _unconfirmed(tool: _Tool, param: str) -> list[str] | None:
    """None where the client asks to confirm nothing. The gateway's own rules hold either way."""
    if tool.require_approval in (None, "never"):
        return None
    if tool.require_approval == "always":
        return []
    never = convert(tool.require_approval, _ApprovalFilter, f"{param}.require_approval").never or _ToolFilter()
    return [legal_name(f"{tool.server_label}__{name}") for name in never.tool_names]
