"""The tools that the model is offered in a turn: the client's, and those of ours that are permitted."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from gateway.common.patterns import is_glob, matches
from gateway.core.calls import Call
from gateway.core.decoding import convert, decode
from gateway.core.tokens import estimate
from gateway.errors import BadRequestError
from gateway.executor import Listing, ToolExecutor, pages
from gateway.executor.portable import without_rules
from gateway.executor.registry import Offered
from gateway.executor.search import SearchTools
from gateway.toolspec import Tool
from gateway.turn.builtins import ReadResult
from gateway.turn.notes import Notes
from gateway.turn.turn import Turn

MOST_TOOLS = 128
"""In one request. OpenAI refuses more."""

_SEARCH_PAIR = 2  # search_tools and call_tool


class _Named(msgspec.Struct):
    name: str


class _Declared(msgspec.Struct):
    """An entry of `tools`, or a `tool_choice` that names one."""

    type: str = "function"
    function: _Named | None = None


class _Allowed(msgspec.Struct):
    tools: list[_Declared]
    mode: Literal["auto", "required"] = "auto"


_DECLARED = msgspec.json.Decoder(list[_Declared])
_RAW = msgspec.json.Decoder(list[msgspec.Raw])


class Offer(msgspec.Struct, frozen=True):
    """The tools of one request."""

    tools: list[msgspec.Raw]
    tokens: int


class Catalogue:
    """The client's tools, and those of ours that are permitted. A name that the client declares is the client's."""

    def __init__(self, turn: Turn, executor: ToolExecutor) -> None:
        self.policy = turn.policy
        self._executor = executor
        raw = turn.ask.fields["tools"] if turn.ask.has_tools else b"[]"
        self.declared = decode(raw, _DECLARED, "tools")
        self.theirs = decode(raw, _RAW)
        self.their_names = {each.function.name for each in self.declared if each.function}
        self.their_tokens = estimate(bytes(raw).decode())
        for name in turn.ask.options.tools or ():
            if not (is_glob(name) or self.is_taken(name)):
                problem = f"gateway.tools names {name!r}, but there is no such tool. GET /api/tools lists them."
                raise BadRequestError(problem, param="gateway.tools", code="tool_not_found")

    def permitted(self) -> list[Listing]:
        return [each for each in self._executor.permitted(self.policy) if each.name not in self.their_names]

    def allows(self, name: str) -> bool:
        return name not in self.their_names and self.policy.allows(name)

    def is_taken(self, name: str) -> bool:
        return name in self.their_names or name in self._executor.tools_of(self.policy)

    def offer(self, ours: list[Listing], own: Sequence[Offered] = ()) -> Offer:
        """`own` are the tools that belong to the turn."""
        if (count := len(self.theirs) + len(ours) + len(own)) > MOST_TOOLS:
            problem = f"There are {count} tools, with the gateway's, and a request can have {MOST_TOOLS}."
            raise BadRequestError(problem, param="tools", code="too_many_tools")
        shown: Sequence[Listing | Offered] = ours
        if any(each.tool.calls_tools for each in ours):
            shown = [each.beside_code for each in ours]
        tools = list(self.theirs)
        tokens = self.their_tokens
        for each in (*shown, *own):
            tools.append(each.wire)
            tokens += each.tokens
        return Offer(tools, tokens)

    def keep_only(self, names: list[str]) -> None:
        pairs = zip(self.declared, self.theirs, strict=True)
        self.theirs = [raw for each, raw in pairs if each.function and each.function.name in names]
        self.their_names &= set(names)
        self.policy = self.policy.narrowed(names)


class Toolset:
    """What the auto loop offers of the catalogue. `tool_choice` binds it.

    Only a change of permissions or of the registry changes the offer, so that the provider's prompt cache holds.
    """

    def __init__(self, turn: Turn, executor: ToolExecutor, notes: Notes, page_size: pages.PageSize) -> None:
        self._catalogue = catalogue = Catalogue(turn, executor)
        self._executor = executor
        self._reader = None if catalogue.is_taken(pages.READ_RESULT) else ReadResult(notes, page_size)
        self._search: SearchTools | None = None
        self._own: dict[str, Tool] = {}
        self._offered: list[Listing] = []
        self._offer: Offer | None = None
        """The latest, which was made of those."""
        self._chosen: list[str] = []
        """The tools that `tool_choice` names. They need no search."""
        self._hosted = {name for each in turn.ask.hosted for name in each.tools}
        for index, each in enumerate(catalogue.declared):
            if each.type != "function" or not each.function:
                problem = f"tools[{index}] is not a function. Auto mode takes only those; use standard mode."
                raise BadRequestError(problem, param=f"tools[{index}]")
        self.choice = turn.setting("tool_choice")
        """The request's `tool_choice`, or else the agent's."""
        if turn.ask.is_side_task:
            self.choice = "none" if self.choice == "none" else None
        elif "tool_choice" in turn.ask.fields:
            self.choice = self._checked(self.choice)
        self.policy = catalogue.policy

    @property
    def client_has_tools(self) -> bool:
        return bool(self._catalogue.declared)

    def is_the_clients(self, name: str) -> bool:
        return name in self._catalogue.their_names

    def offer(self) -> Offer:
        ours = self._catalogue.permitted()
        if self._offer is None or ours != self._offered:
            self._offer = self._offer_of(ours)
            self._offered = ours
        return self._offer

    def _offer_of(self, ours: list[Listing]) -> Offer:
        catalogue = self._catalogue
        room = MOST_TOOLS - len(catalogue.theirs)
        if not self._search and room >= _SEARCH_PAIR and len(ours) > min(self._executor.limits.tools_shown, room):
            self._search = SearchTools(
                self._executor.search(catalogue.policy), ours, catalogue.allows, catalogue.is_taken
            )
        self._own = {}
        own = []
        if self._search:
            for tool in (self._search, self._search.call_tool):
                self._own[tool.name] = tool
                own.append(_offered(tool))
            ours = [each for each in ours if each.name in self._chosen][: room - _SEARCH_PAIR]
        if self._reader and 0 < len(ours) + len(own) < room:
            self._own[self._reader.name] = self._reader
            own.append(_OFFERED_READER)
        return catalogue.offer(ours, own)

    def own_tool(self, name: str) -> Listing | None:
        """Made only for a call, since that compiles the tool's schema."""
        return Listing(self._own[name]) if name in self._own else None

    def unwrapped(self, call: Call) -> Call:
        """What to run for a call of the model's, which may have come through `call_tool`."""
        meant = self._search.call_tool.unwrapped(call) if self._search else call
        return call if self.is_the_clients(meant.name) else meant

    def _checked(self, choice: Any) -> Any:
        if choice in (None, "auto", "none"):
            return "none" if choice == "none" else None
        offered = self._catalogue.their_names | {each.name for each in self._catalogue.permitted()}
        if choice == "required":
            if not offered:
                raise BadRequestError("tool_choice is required, but no tool is permitted.", param="tool_choice")
            return choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = convert(choice.get("allowed_tools"), _Allowed, "tool_choice.allowed_tools")
            self._catalogue.keep_only(self._names(allowed.tools, offered))  # few providers know `allowed_tools`
            return "required" if allowed.mode == "required" and allowed.tools else None
        self._names([convert(choice, _Declared, "tool_choice")], offered)
        return choice

    def _names(self, chosen: list[_Declared], offered: set[str]) -> list[str]:
        names = []
        for name in (each.function.name if each.function else each.type for each in chosen):
            if name in offered:
                names.append(name)
            elif name in self._hosted:  # a glob, or a tool that has been named as ignored
                names += [each for each in sorted(offered) if matches([name], each)]
            else:
                problem = f"tool_choice names {name[:100]!r}, which is unknown or not permitted."
                how = self._executor.registry.how_to_enable(name)
                raise BadRequestError(f"{problem} {how or ''}".strip(), param="tool_choice")
        self._chosen = names
        return names


def _offered(tool: Tool | type[Tool]) -> Offered:
    """For a tool whose schema every provider accepts as it is."""
    function = {"name": tool.name, "description": tool.description, "parameters": without_rules(dict(tool.parameters))}
    wire = msgspec.json.encode({"type": "function", "function": function})
    return Offered(msgspec.Raw(wire), estimate(wire.decode()))


_OFFERED_READER = _offered(ReadResult)
