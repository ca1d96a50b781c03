"""The tools that exist, each with its source and the options that the configuration gives it, and who sees which."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

import msgspec
from cachetools import LRUCache

from gateway.common.lazy import lazy
from gateway.common.patterns import is_glob, matches
from gateway.core.decoding import explain
from gateway.core.tokens import estimate
from gateway.errors import ConfigError
from gateway.executor.arguments import Schema
from gateway.executor.cache_tags import Tags, check_for_slips
from gateway.executor.portable import PortableSchema, without_rules
from gateway.executor.rules import Rule, rule_of
from gateway.executor.signatures import result_shape, signature
from gateway.executor.spelling import IdleGuards
from gateway.formatters.selection import Selection
from gateway.formatters.text import unwrapped
from gateway.tools.source import BUILT_IN, LeftOut, Source, Viewer, source_by_code
from gateway.toolspec import AfterUntrusted, CacheScope, Tool, parameter_types

T = TypeVar("T")

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MOST_VIEWS = 1000
_OFF_UNTIL_ENABLED = ("web_search",)
"""It would send the model's words, and any private text among them, to strangers."""


class ToolPolicy(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The options that any tool takes under `tools`. Null leaves the tool's own choice."""

    enabled: bool | None = None
    """False leaves the tool out. `web_search` is left out unless this is true."""
    timeout: Seconds | None = None
    """Seconds for one call."""
    deny: bool | str | None = None
    """Refuses a call: true, false, or a CEL expression over `arguments`, `user`, `groups` and `context`."""
    confirm: bool | str | None = None
    """The user must confirm the call. It takes what `deny` takes."""
    approval: bool | str | None = None
    """The call waits until an approver approves it. It takes what `deny` takes."""
    title: str | None = None
    """What a chat shows of a call. By default, the tool's own title, or else its name in words."""
    cache: bool | None = None
    """Whether results are cached."""
    cache_ttl: Seconds | None = None
    """Seconds that a result is kept."""
    cache_scope: CacheScope | None = None
    """Who shares a cached result."""
    cache_tags: list[str] | None = None
    """Tags of a cached result, with arguments in braces: `order:{order_id}`."""
    invalidates: list[str] | None = None
    """The tags and tools whose results a call ends. By default, one with side effects ends all of its source's."""
    prefetch: bool = False
    """Make the calls that the model is likely to ask for, into the cache, while it thinks. This implies `cache`."""
    select: str | None = None
    """A JMESPath expression that chooses what the model reads of a result. `result.data` stays whole."""
    side_effects: bool | None = None
    """Whether running it twice could do harm."""
    idempotent: bool | None = None
    """A background response may repeat a call that a crash cut short."""
    untrusted: bool | None = None
    """Its results may carry a stranger's instructions."""
    after_untrusted: AfterUntrusted | None = None
    """What becomes of a call once the conversation holds an untrusted result."""


class Offered(NamedTuple):
    wire: msgspec.Raw
    tokens: int


class Listing:
    """A tool as the gateway runs it: its own choices, overridden by the configuration's."""

    def __init__(self, tool: Tool, policy: ToolPolicy | None = None, source: Source | None = None) -> None:
        policy = policy or ToolPolicy()
        self.tool = tool
        self.source = source or source_by_code(tool)
        self.name = tool.name
        self.schema = Schema(tool.name, tool.parameters)
        self.timeout = policy.timeout or tool.timeout
        self.deny = self._rule("deny", policy)
        self.confirm = self._rule("confirm", policy)
        self.approval = self._rule("approval", policy)
        self.is_guarded = bool(self.deny or self.confirm or self.approval)
        self.untrusted = _first(policy.untrusted, tool.untrusted)
        self.per_user = tool.per_user
        """Also set once a call has asked for a credential."""
        self.cache = _first(policy.cache, policy.prefetch or tool.cache)
        self.cache_ttl = policy.cache_ttl or tool.cache_ttl
        self.cache_scope = policy.cache_scope or tool.cache_scope or ("session" if tool.context_parameter else "caller")
        self.versioned = type(tool).cache_version is not Tool.cache_version
        self.side_effects = _first(policy.side_effects, tool.side_effects, not (policy.cache or tool.cache))
        usual: AfterUntrusted = "approve" if self.side_effects else "allow"
        self.after_untrusted = policy.after_untrusted or tool.after_untrusted or usual
        self.idempotent = _first(policy.idempotent, tool.idempotent)
        # A thread cannot be stopped, so its effect will happen; waiting for it lets the tape say what it was.
        in_thread = hasattr(tool, "execute") and not inspect.iscoroutinefunction(tool.execute)
        self.cancellable = tool.cancellable and not (in_thread and self.side_effects)
        own_tags = tool.cache_tags if policy.cache_tags is None else policy.cache_tags
        invalidates = tool.invalidates if policy.invalidates is None else policy.invalidates
        self.tags = Tags(tool.name, self.source, own_tags, invalidates)
        self._options = policy
        is_said_to_write = policy.side_effects or (self.side_effects and tool.side_effects) or invalidates
        self.might_be_cached = policy.cache is None and not (is_said_to_write or self.source is BUILT_IN)
        """It is not cached, and nothing says that it must not be."""
        self.selection = _selection(tool.name, policy.select)
        self.why_not_ahead = self._why_not_ahead()
        """What keeps its calls from being made before they are asked for, if anything does."""
        self.prefetch = policy.prefetch and not self.why_not_ahead

    @property
    def title(self) -> str | None:
        return self._options.title or self.tool.title

    def _rule(self, option: str, policy: ToolPolicy) -> Rule | None:
        given = getattr(policy, option)
        if given is None:
            return rule_of(getattr(self.tool, option), f"{option} of the tool {self.name!r}", self.schema)
        return rule_of(given, f"tools.{self.name}.{option}", self.schema)

    def _why_not_ahead(self) -> str | None:
        if self.side_effects:
            return "it has side effects. If it only reads, set `side_effects: false`"
        if self.approval or self.confirm:
            return "its calls may wait for a person"
        if not self.cache:
            return "`cache` is false, so its results would be thrown away"
        return None

    def writes(self, arguments: Mapping[str, Any]) -> bool:
        """Whether this call may change what others read."""
        method = self.tool.http_method(arguments)
        if method and self._options.side_effects is None:
            return method not in ("GET", "HEAD")
        return self.side_effects

    def obeys_replies(self, arguments: Mapping[str, Any]) -> bool:
        """Whether this call is a GET, whose reply says how it may be cached."""
        is_ruled_out = self._options.cache is False or self._options.side_effects
        return not is_ruled_out and self.tool.http_method(arguments) == "GET"

    def content_of(self, data: Any) -> Any:
        """A result's data, less what its source has wrapped it in."""
        if self.source.kind == "MCP server":
            return unwrapped(data)
        return data

    def for_model(self, data: Any) -> Any:
        """What the model reads of a result's data."""
        content = self.content_of(data)
        if self.selection:
            return self.selection.of(content)
        return content

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.tool.description, "parameters": dict(self.tool.parameters)}

    @lazy
    def wire(self) -> msgspec.Raw:
        """Its entry in a request's `tools`. Encoded on first use, since starting may change the description."""
        return self._wire(self.tool.description)

    @lazy
    def tokens(self) -> int:
        return estimate(bytes(self.wire).decode())

    @lazy
    def beside_code(self) -> Offered:
        """For a model that can also call the tool from code, and so needs to know what it returns."""
        if not self.tool.returns:
            return Offered(self.wire, self.tokens)
        if self.source is BUILT_IN:  # these are in every prompt, so their arguments are not listed twice
            wire = self._wire(f"{self.tool.description} Returns {result_shape(self.tool)}")
        else:
            wire = self._wire(f"{self.tool.description}\n\nIn python_exec: {signature(self.tool)}".strip())
        return Offered(wire, estimate(bytes(wire).decode()))

    def with_real_names(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Providers refuse names such as `ids[]`, so the model knows those arguments by others."""
        real = self._portable.real_names
        return {real.get(name, name): value for name, value in arguments.items()} if real else arguments

    @lazy
    def _portable(self) -> PortableSchema:
        return PortableSchema(self.tool.parameters)

    def _wire(self, description: str) -> msgspec.Raw:
        function = self._portable.function(self.name, description)
        if self.source is BUILT_IN:
            function["parameters"] = without_rules(function["parameters"])
        return msgspec.Raw(msgspec.json.encode({"type": "function", "function": function}))


class Tools:
    """Those that one principal sees. Which of them it may use is for its policy to say."""

    def __init__(self, listings: dict[str, Listing]) -> None:
        self._listings = listings
        self._in_order: dict[str, Listing] | None = None

    def __iter__(self) -> Iterator[Listing]:
        return iter(self.by_name().values())

    def by_name(self) -> Mapping[str, Listing]:
        """In the same order on every replica, whichever source answered first, since prompts list the tools."""
        if self._in_order is None:
            for_models = [name for name, each in self._listings.items() if not each.tool.is_for_apps]
            self._in_order = {name: self._listings[name] for name in sorted(for_models, key=_prefix_of)}
        return self._in_order

    def of_apps(self) -> list[Listing]:
        """Those that only an MCP app calls. Iteration leaves them out."""
        return sorted((each for each in self._listings.values() if each.tool.is_for_apps), key=lambda each: each.name)

    def __len__(self) -> int:
        return len(self._listings)

    def __contains__(self, name: str) -> bool:
        return name in self._listings

    def get(self, name: str) -> Listing | None:
        return self._listings.get(name)


class _View(NamedTuple):
    own: list[tuple[Source, Sequence[Tool]]]
    """What it was made from, beside the registry."""
    tools: Tools


class ToolRegistry(Tools):
    """The tools that everybody sees."""

    def __init__(self, options: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """`options` is the configuration's `tools`."""
        super().__init__({})
        self._options = options or {}
        self.idle_guards = IdleGuards(self._options)
        self._views: LRUCache[Viewer, _View] = LRUCache(_MOST_VIEWS)
        self.tools: dict[str, Tool] = {}
        """All that were added, with those that are off."""
        self.source_of: dict[str, Source] = {}
        """By the names of those."""
        self.remote_sources: list[Source] = []
        """The APIs and the MCP servers, whether or not they have any tools."""
        self.how_to_install: dict[str, str] = {}
        """By the names of the tools that could not be added, for want of their packages."""

    @property
    def is_personal(self) -> bool:
        """Whether any caller may see other tools than these."""
        return any(source.is_personal for source in self.remote_sources)

    def seen_by(self, viewer: Viewer) -> Tools:
        """With the lists that sources have shown to this caller alone, in place of their common ones."""
        lists = [(source, source.tools_for(viewer)) for source in self.remote_sources if source.is_personal]
        own = [(source, tools) for source, tools in lists if tools is not None]
        if not own:
            return self
        view = self._views.get(viewer)
        if view is None or view.own != own:
            view = self._views[viewer] = _View(own, self._with(own))
        return view.tools

    def stand_in(self, viewer: Viewer, name: str) -> Listing | None:
        """For a tool that this caller might see once they had signed in to its source."""
        for source in self.remote_sources:
            tool = source.stand_in(viewer, name)
            if tool and self.policy(name).enabled is not False:
                return Listing(tool, None, source)
        return None

    def add(self, tool: Tool, source: Source | None = None) -> None:
        """Offer a tool from the next model call on, unless the configuration disables it."""
        listing = self._listing(tool, source)
        if listing:
            self._listings[tool.name] = listing
        self.tools[tool.name] = tool
        self.source_of[tool.name] = source or source_by_code(tool)
        self._changed()

    def remove(self, name: str) -> None:
        self.tools.pop(name, None)
        self.source_of.pop(name, None)
        self._listings.pop(name, None)
        self._changed()

    def become(self, other: "ToolRegistry") -> None:
        """Take the other's options and tools, all at once."""
        for name, listing in other._listings.items():
            if earlier := self._listings.get(name):
                listing.per_user |= earlier.per_user
        other.idle_guards.learn_from(self.idle_guards)
        self.idle_guards = other.idle_guards
        self._options = other._options
        self.tools = other.tools
        self.source_of = other.source_of
        self._listings = other._listings
        self._changed()

    def how_to_enable(self, name: str) -> str | None:
        """For a tool that is off only because nobody has enabled it, or installed what it needs."""
        if name in self.how_to_install and name not in self.tools and self.policy(name).enabled is not False:
            return self.how_to_install[name]
        if name in _OFF_UNTIL_ENABLED and name in self.tools and self.policy(name).enabled is None:
            return f"To turn {name} on, write `tools: {{{name}: {{enabled: true}}}}` in the gateway's toolway.yaml."
        return None

    def left_out(self) -> list[LeftOut]:
        return [each for source in self.remote_sources for each in source.left_out]

    def policy(self, name: str) -> ToolPolicy:
        return _convert(name, {k: v for k, v in self._given(name).items() if _is_common(k)}, ToolPolicy)

    def settings(self, name: str, kind: type[T]) -> T:
        """A built-in tool's own options."""
        return _convert(name, {k: v for k, v in self._given(name).items() if not _is_common(k)}, kind)

    def check_options(self, expected: list[str], with_settings: list[str]) -> None:
        """Refuse options that reach no tool: a misspelt `approval` must not pass in silence.

        `expected` has names or globs of tools that may be absent now, and `with_settings` those with their own options.
        """
        check_for_slips({each.name: each.tags for each in self}, self.tools)
        for pattern, options in self._options.items():
            known = pattern in self.tools or matches(expected, pattern)
            if not (known or is_glob(pattern)):
                raise ConfigError(f"tools.{pattern} names no tool. There are: {', '.join(self._listings)}.")
            has_own = any(matches([pattern], name) for name in with_settings)
            policy = _convert(pattern, {k: v for k, v in options.items() if _is_common(k) or not has_own}, ToolPolicy)
            Tags(pattern, BUILT_IN, policy.cache_tags or (), policy.invalidates)
            _selection(pattern, policy.select)  # a server's tools may come later

    def check_prefetching(self) -> None:
        """A tool that a server lists only later is offered all the same, and is not prefetched."""
        for listing in self:
            if listing.why_not_ahead and self.policy(listing.name).prefetch:
                raise ConfigError(f"tools.{listing.name}.prefetch cannot be set: {listing.why_not_ahead}.")

    def _listing(self, tool: Tool, source: Source | None, *, is_own: bool = False) -> Listing | None:
        """None for a tool that is off. A caller's own takes the place of the one that its source shows everybody."""
        _check(tool)
        held = self.tools.get(tool.name)
        if held and not (is_own and self.source_of[tool.name] is source):
            raise ConfigError(f"Two tools are named {tool.name!r}: {_origin(held)} and {_origin(tool)}. Rename one.")
        self.idle_guards.saw(tool.name)
        policy = self.policy(tool.name)
        if not _first(policy.enabled, tool.name not in _OFF_UNTIL_ENABLED):
            return None
        return Listing(tool, policy, source)

    def _with(self, own: list[tuple[Source, Sequence[Tool]]]) -> Tools:
        replaced = [source for source, _ in own]
        listings = {name: listing for name, listing in self._listings.items() if listing.source not in replaced}
        for source, tools in own:
            for tool in tools:
                try:
                    if listing := self._listing(tool, source, is_own=True):
                        listings.setdefault(tool.name, listing)
                except ConfigError as error:
                    LeftOut(str(source), tool.name, str(error)).warn()
        return Tools(listings)

    def _changed(self) -> None:
        self._in_order = None
        self._views.clear()

    def _given(self, name: str) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for pattern, options in self._options.items():
            if pattern != name and matches([pattern], name):
                given |= options
        return given | dict(self._options.get(name, {}))


def _selection(tool_name: str, expression: str | None) -> Selection | None:
    if expression is None:
        return None
    try:
        return Selection(expression)
    except ValueError as error:
        raise ConfigError(f"tools.{tool_name}.select is not JMESPath: {error}") from None


def _prefix_of(name: str) -> str:
    return name.partition("__")[0] if "__" in name else ""


def _is_common(option: str) -> bool:
    return option in ToolPolicy.__struct_fields__


def _convert(name: str, options: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(options, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(" ".join(explain(error, f"tools.{name}"))) from None


def _first(*choices: bool | None) -> bool:
    return next(choice for choice in choices if choice is not None)


def _check(tool: Tool) -> None:
    if not isinstance(tool, Tool):
        raise ConfigError(f"{tool!r} is not a Tool. Decorate a function with @tool, or give an instance of a subclass.")
    name = getattr(tool, "name", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(f"The tool {_origin(tool)} needs a name of 1 to 64 letters, digits, _ or -, not {name!r}.")
    if tool.after_untrusted not in (None, *get_args(AfterUntrusted)):
        raise ConfigError(f"after_untrusted of the tool {name!r} must be allow, approve or deny.")
    if not hasattr(tool, "execute") and type(tool).run is Tool.run:
        raise ConfigError(f"The tool {name!r} has no execute method.")
    if hasattr(tool, "execute") and not tool.context_parameter:
        _check_for_hidden_context(tool)


def _check_for_hidden_context(tool: Tool) -> None:
    """A parameter that is needed, is not in the schema and is of an unknown type is most likely the context."""
    parameters = inspect.signature(tool.execute).parameters
    for name, hint in parameter_types(tool.execute).items():
        parameter = parameters[name]
        gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        needed = parameter.default is parameter.empty and not gathers
        if isinstance(hint, str) and needed and name not in tool.parameters.get("properties", {}):
            raise ConfigError(
                f"The parameter {name!r} of the tool {tool.name!r} is not in its schema, and its type {hint!r} "
                "cannot be resolved. Import that at the top of the module, and not under TYPE_CHECKING."
            )


def _origin(tool: Tool) -> str:
    maker = vars(tool).get("execute") or type(tool)
    return f"{maker.__module__}.{maker.__qualname__}"
