"""What a tool is: `Tool`, the `@tool` decorator, and what a call receives and returns."""

import asyncio
import contextvars
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import methodcaller
from pathlib import Path, PurePath
from types import SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    Protocol,
    TypedDict,
    TypeVar,
    Union,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import msgspec

from gateway import private
from gateway.errors import ScopedError

T = TypeVar("T")

CacheScope = Literal["session", "caller", "key", "global"]
"""Who shares a cached result: one session and `context`, one key and user, one key, or everybody."""
AfterUntrusted = Literal["allow", "approve", "deny"]


class ToolError(ScopedError):
    """Raised by a tool or a hook to fail the call. The model reads the message, so say what to do instead."""


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or a file that goes with a result. Give its `data`, or the `path` of a file in the workspace."""

    data: bytes | None = field(default=None, repr=False)
    media_type: str | None = None
    """By default it is told from the first bytes, or from the name."""
    name: str | None = None
    """What to call `data` in the workspace. Where another file has that name, a suffix is added."""
    path: str | None = None
    made: bool = True
    """False for a file that the tool only read, which is not listed in `gateway.files`."""

    def __post_init__(self) -> None:
        if not (isinstance(self.data, bytes) or (self.data is None and self.path)):
            raise TypeError("An Attachment needs bytes as its data, or the path of a file in the workspace")


@dataclass(init=False)
class ToolResult:
    """The outcome of a call. `content` is another name for `data`."""

    # Only the three below are fields, so the others stay out of a result's JSON.
    __slots__ = ("attachments", "data", "error", "headers", "mcp_content", "success")

    success: bool
    """Whether the call succeeded."""
    data: Any
    """What the tool returned."""
    error: str | None
    """Why the call failed, if it did."""

    def __init__(
        self,
        success: bool | None = None,
        data: Any = None,
        error: str | None = None,
        *,
        content: Any = None,
        attachments: Iterable[Attachment] = (),
        mcp_content: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        self.success = error is None if success is None else success
        self.data = content if data is None else data
        self.error = error
        self.attachments = list(attachments)
        self.headers = headers
        """Those of an HTTP reply that the model needs. It reads them, and the data as their `body`."""
        self.mcp_content = mcp_content
        """The fields of an MCP server's answer that the rest does not give exactly. `/mcp` passes them on."""

    def __post_init__(self) -> None:
        """msgspec calls this, and not `__init__`, for a result that it reads from JSON."""
        self.attachments = []
        self.mcp_content = self.headers = None

    @property
    def content(self) -> Any:
        return self.data


class Vault(Protocol):
    """The gateway's own encrypted records for one user, beside their credentials. Each name holds a slash."""

    async def get(self, name: str) -> str | None: ...

    async def swap(self, name: str, expected: str | None, value: str | None, expires: float | None = None) -> bool:
        """Store `value` if the record is as `expected`, on whichever replica. None stands for no record."""


@dataclass
class Freshness:
    """Between the cache and a tool that makes a GET: the ETag to ask with, and then the reply's own rules."""

    known_etag: str = ""
    is_unchanged: bool = False
    """The server says that the cached result still holds."""
    etag: str = ""
    seconds: float | None = None
    """For how long the result may be served. None: the reply does not say."""
    may_be_stored: bool = True


@dataclass(slots=True)
class Elicitation:
    """What an MCP server asks the user in the middle of a call: to fill in a form, or to open a page."""

    tool_name: str
    server: str
    message: str
    schema: dict[str, Any] | None = None
    url: str | None = None
    label: str | None = None
    """The server's own name for it."""


class UserAnswer(msgspec.Struct):
    action: Literal["accept", "decline", "cancel"]
    content: dict[str, str | int | float | bool | list[str] | None] | None = None
    was_asked: bool = True
    """False where it was declined for a user who could not be reached."""


class Host:
    """What the gateway does for a running call. This one is for a tool that is run by hand, with no gateway."""

    printed: Callable[[], str] = str
    """Set by a tool that has output so far. That is added to the error if the call times out."""
    before_waiting: Callable[[], None] | None = None
    """Set by a tool that calls others, to be told before one waits for a person. `ToolError` refuses that call."""
    may_go_on: bool = False
    """Set by a tool whose write may take effect after it has returned, as when the connection broke off."""
    freshness: Freshness | None = None
    """Set where the call is a GET that the cache may keep."""

    async def invalidate(self, tag: str) -> None:
        """Nothing is cached."""

    async def credential(self, name: str) -> str:
        raise ToolError(f"The credential {name!r} is missing: this tool is not being run by a gateway.")

    def vault(self) -> Vault | None:
        """The user's, if there is one."""
        return None

    async def sign_in_first(self, server: str, challenge: str | None) -> ToolError:
        """The error for a call that needs a sign-in. A link to that goes to the client, and not to the model."""
        return ToolError(f"The user must sign in to {server} first, so nothing was run.")

    def keep_place(self) -> None:
        """The private place holds something besides files, so a follow-up must find it."""

    def place_check(self) -> Callable[[], Awaitable[bool]] | None:
        """A function that says whether the private place has been deleted. None for a place that cannot be."""
        return None

    def hide(self, secret: str) -> None:
        """Have it masked in this call's result, like a credential."""

    def masked(self, text: str) -> str:
        """Less the gateway's secrets and this call's. A result is masked anyway, but half a secret is not found."""
        return text

    async def progress(self, text: str, done: float | None = None, total: float | None = None) -> None:
        """Nobody is watching."""

    async def elicit(self, question: Elicitation) -> UserAnswer:
        """It is declined where the user cannot be reached."""
        return UserAnswer("decline", was_asked=False)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Call another tool as the same caller, through all of the executor's checks."""
        return ToolResult(error="No other tool can be called: this one is not being run by a gateway.")


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolContext:
    """Who is calling. A tool receives it by annotating a parameter; the model never sees or sets it."""

    key: str = "default"
    """The name of the caller's API key, never its secret."""
    user: str | None = None
    session_id: str | None = None
    context: Any = None
    """The session's or the request's `context`."""
    call_id: str = ""
    workspace: Path = field(default_factory=Path)
    """The folder of this session or caller. It exists by the time that a tool receives the context."""
    messages: Sequence[Mapping[str, Any]] = ()
    """The conversation as the model last saw it, less the system prompt. Empty for a direct call."""
    max_chars: int = 32_000
    """How much of the formatted result the model sees before it is cut."""
    host: Host = field(default_factory=Host, repr=False, compare=False)
    may_search: Callable[[str], bool] = field(default=lambda collection: True, repr=False, compare=False)
    """Whether the caller may search a collection of the knowledge base."""

    async def credential(self, name: str) -> str:
        """This user's own secret. Raises `ToolError` if none is stored. It is masked in the call's result."""
        return await self.host.credential(name)

    async def progress(self, text: str) -> None:
        """Tell whoever watches the turn how the call is getting on. The model does not read it."""
        await self.host.progress(text)

    async def invalidate(self, tag: str) -> None:
        """End the cached results that have this tag, for every caller. A tool's name is a tag of all its results."""
        await self.host.invalidate(tag)


class Tool:
    """Something that a model can call. Subclass it to write the JSON Schema yourself, or use `@tool`."""

    name: str
    title: str | None = None
    """What a chat shows of a call. By default, the name in words."""
    description: str = ""
    parameters: Mapping[str, Any] = {"type": "object", "properties": {}}
    returns: Mapping[str, Any] | None = None
    """The JSON Schema of the result's data, for a model that writes code. Results are not checked against it."""
    instructions: str | None = None
    """Added to the system prompt where the tool is permitted. A text that several tools share is added once."""

    cache: bool = False
    cache_ttl: float | None = None
    """Seconds, in place of the cache's own TTL."""
    cache_scope: CacheScope | None = None
    """By default `session` for a tool that takes a `ToolContext`, and `caller` otherwise."""
    cache_tags: Sequence[str] = ()
    """Tags of a cached result, with arguments in braces: `order:{order_id}`."""
    invalidates: Sequence[str] | None = None
    """The tags that a call ends. By default, one with side effects ends every cached result of its source."""
    side_effects: bool | None = None
    """By default, true unless the tool is cached. A turn that fails after a side effect is not retried."""
    idempotent: bool = False
    """A call that a crash cut short may run again. It has the same `ctx.call_id`, to use as an idempotency key."""
    cancellable: bool = True
    """False lets a running call finish, within its time limit, when the client leaves."""
    timeout: float | None = None
    """Seconds, in place of `limits.tool_seconds`."""
    deny: bool | str = False
    """Refuses a call. Like the next two, it is true, false, or a CEL expression that says which calls."""
    confirm: bool | str = False
    """The user must confirm the call."""
    approval: bool | str = False
    """The call waits until an approver approves it."""
    untrusted: bool = False
    """Its results may carry a stranger's instructions."""
    after_untrusted: AfterUntrusted | None = None
    """What becomes of a call once the conversation holds such a result. By default, one with side effects waits."""
    per_user: bool = False
    """Its results depend on the user, so users share none in the cache. Asking for a credential implies this."""
    calls_tools: bool = False
    """It runs the model's code, which can call the other tools. Beside it, their descriptions say what they return."""
    is_for_apps: bool = False
    """Only an MCP app calls it. No model is offered it, or can call it."""

    execute: Callable[..., Any]
    """Does the work, given the arguments by name. It returns a `ToolResult` or plain data, and may be a plain `def`."""

    async def start(self) -> None:
        """Called once, when the gateway starts."""

    async def close(self) -> None:
        """Called once, when the gateway stops."""

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> str | None:
        """Joins the cache key. Return something that changes with the data behind the result, such as a file's time.

        None keeps this call out of the cache.
        """
        return ""

    def http_method(self, arguments: Mapping[str, Any]) -> str | None:
        """For a tool whose call is one HTTP request. A GET is then no write, and the cache obeys its reply."""
        return None

    @cached_property
    def context_parameter(self) -> str | None:
        """The name of the parameter of `execute` that asks for a `ToolContext`."""
        hints = parameter_types(self.execute) if hasattr(self, "execute") else {}
        return next((name for name, hint in hints.items() if _is_context(hint)), None)

    async def run(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        """Call `execute`, with none of the executor's checks."""
        if self.context_parameter:
            private.make_folder(ctx.workspace)
            arguments = {**arguments, self.context_parameter: ctx}
        if inspect.iscoroutinefunction(self.execute):
            value = await self.execute(**arguments)
        else:
            value = await in_thread(lambda: self.execute(**arguments))
        if inspect.isawaitable(value):  # an async function behind a plain decorator
            value = await value
        return value if isinstance(value, ToolResult) else ToolResult(data=value)


class ToolOptions(TypedDict, total=False):
    """What `@tool(...)` takes. Each sets the `Tool` attribute of the same name."""

    name: str
    title: str
    description: str
    cache: bool
    cache_ttl: float
    cache_scope: CacheScope
    cache_tags: Sequence[str]
    invalidates: Sequence[str]
    side_effects: bool
    idempotent: bool
    cancellable: bool
    timeout: float
    deny: bool | str
    confirm: bool | str
    approval: bool | str
    untrusted: bool
    after_untrusted: AfterUntrusted
    per_user: bool


class FunctionTool(Tool):
    """A tool made from a typed function, which can still be called as that function."""

    def __init__(self, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        import docstring_parser

        if unknown := options.keys() - ToolOptions.__annotations__.keys():
            raise TypeError(f"@tool has no option {min(unknown)!r}; it has {', '.join(ToolOptions.__annotations__)}")
        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        self.execute = function
        self.name = function.__name__
        self.description = (doc.description or "").strip()
        self._arguments = self._arguments_type({p.arg_name: p.description for p in doc.params})
        self.parameters = _schema_of(self._arguments)
        self.returns = _schema_of_result(function)
        vars(self).update(options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.execute(*args, **kwargs)

    async def run(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        try:  # from JSON's types to the annotated ones: dates, enums, dataclasses
            typed = msgspec.convert(arguments, self._arguments, strict=False, dec_hook=_foreign_value)
        except msgspec.ValidationError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}") from None
        return await super().run({name: getattr(typed, name) for name in arguments}, ctx)

    def _arguments_type(self, descriptions: Mapping[str, str | None]) -> type[msgspec.Struct]:
        hints = get_type_hints(self.execute, include_extras=True)
        fields: list[Any] = []
        for name, parameter in inspect.signature(self.execute).parameters.items():
            if name == self.context_parameter or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            hint = hints.get(name, Any)
            if _holds_context(hint, set()):
                raise TypeError(
                    f"The parameter {name!r} of {self.name} holds a ToolContext, which the model would fill in. "
                    "Take the context as one parameter of its own."
                )
            notes = (
                [note for note in get_args(hint)[1:] if isinstance(note, str)] if get_origin(hint) is Annotated else []
            )
            if description := next(iter(notes), descriptions.get(name)):
                hint = Annotated[hint, msgspec.Meta(description=description)]
            fields.append((name, hint) if parameter.default is parameter.empty else (name, hint, _default(parameter)))
        return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    """The type of each annotated parameter. One that cannot be resolved stays text, and does not affect the others."""
    namespace, types = _globals_of(function), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.annotation is not parameter.empty:
            alone = SimpleNamespace(__annotations__={name: parameter.annotation})
            try:
                types[name] = get_type_hints(alone, namespace)[name]
            except Exception:  # an annotation can be any expression, with names that only a type checker imports
                types[name] = str(parameter.annotation)
    return types


def _globals_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _globals_of(function.func)
    if not inspect.isroutine(function):  # an object that can be called
        function = inspect.unwrap(type(function).__call__)
    return getattr(function, "__globals__", {})


def _is_context(hint: Any) -> bool:
    if isinstance(hint, str):  # imported under TYPE_CHECKING, so its name is all that there is to go by
        return re.search(r"\bToolContext\b", hint) is not None
    if get_origin(hint) in (Union, UnionType):
        return any(map(_is_context, get_args(hint)))
    if named := _named_type(hint):
        return _is_context(named)
    return isinstance(hint, type) and issubclass(hint, ToolContext)


def _named_type(hint: Any) -> Any:
    """What a `NewType` or a `type` statement stands for."""
    return getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None)


def _holds_context(hint: Any, seen: set[Any]) -> bool:
    """Whether there is a `ToolContext` anywhere in a type: in its items, or in its fields."""
    if isinstance(hint, str):  # a Literal's choice, or a note
        return False
    parts = list(get_args(hint))
    if isinstance(hint, type) and hint not in seen:
        seen.add(hint)
        with suppress(NameError, TypeError):  # making the schema says what is wrong with such a class
            parts += get_type_hints(hint).values()
    return _is_context(hint) or any(_holds_context(part, seen) for part in parts)


def _default(parameter: inspect.Parameter) -> Any:
    """msgspec refuses a mutable default as it is."""
    value = parameter.default
    return msgspec.field(default_factory=lambda: value) if isinstance(value, list | dict | set) else value


def _foreign_value(kind: Any, value: Any) -> Any:
    """For the types that msgspec does not know: paths and pydantic models."""
    return kind(value) if issubclass(kind, PurePath) else kind.model_validate(value)


def _schema_of(arguments: type[msgspec.Struct]) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def foreign_schema(kind: Any) -> dict[str, Any]:
        if issubclass(kind, PurePath):
            return {"type": "string"}
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(
                f"A model cannot pass a {kind.__name__}. Use JSON's types, a dataclass or a pydantic model."
            )
        schema: dict[str, Any] = kind.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        return schema

    definitions.update(msgspec.json.schema(arguments, schema_hook=foreign_schema)["$defs"])
    schema: dict[str, Any] = definitions.pop(arguments.__name__)
    del schema["title"]
    return schema | {"$defs": definitions} if definitions else schema


def _schema_of_result(function: Callable[..., Any]) -> dict[str, Any] | None:
    try:
        hint = get_type_hints(function)["return"]
        if hint is ToolResult:
            return None
        return msgspec.json.schema(hint, schema_hook=methodcaller("model_json_schema")) or None
    except Exception:  # a function may return anything, and need not say what
        return None


@overload
def tool(function: Callable[..., Any], /) -> FunctionTool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function: the schema comes from its annotations, the description from its docstring."""
    if function is not None:
        return FunctionTool(function, **options)
    return lambda function: FunctionTool(function, **options)


async def in_thread(work: Callable[[], T]) -> T:
    """Run blocking work off the event loop.

    Each call has a daemon thread of its own, not a pool's: a thread cannot be stopped, so one that hangs must
    neither starve other calls nor keep the process from exiting.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # asyncio can carry neither SystemExit nor StopIteration
                plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if plain else RuntimeError(repr(error)))

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)
