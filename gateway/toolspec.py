"""What a tool is: `Tool`, the `@tool` decorator, and what a call receives and returns."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, TypedDict, TypeVar, Unpack, get_args, get_origin, get_type_hints, overload

import msgspec

T = TypeVar("T")

CacheScope = Literal["session", "caller", "key", "global"]
"""Who shares a cached result: one session and `context`, one key and user, one key, or everybody."""


class ToolError(Exception):
    """Raised by a tool or a hook to fail the call. The model reads the message, so say what to do instead."""


@dataclass(init=False, slots=True)
class ToolResult:
    """The outcome of a call. `content` is another name for `data`."""

    success: bool
    data: Any
    error: str | None

    def __init__(
        self, success: bool | None = None, data: Any = None, error: str | None = None, *, content: Any = None
    ) -> None:
        self.success = error is None if success is None else success
        self.data = content if data is None else data
        self.error = error

    @property
    def content(self) -> Any:
        return self.data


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


class Tool:
    """Something that a model can call. Subclass it to write the JSON Schema yourself, or use `@tool`."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = {"type": "object", "properties": {}}

    cache: bool = False
    cache_ttl: float | None = None
    """Seconds, in place of the cache's own TTL."""
    cache_scope: CacheScope | None = None
    """By default `session` for a tool that takes a `ToolContext`, and `caller` otherwise."""
    side_effects: bool | None = None
    """By default, true unless the tool is cached. A turn that fails after a side effect is not retried."""
    cancellable: bool = True
    """False lets a running call finish, within its time limit, when the client leaves."""
    timeout: float | None = None
    """Seconds, in place of `limits.tool_seconds`."""
    approval: bool = False
    """True makes each call wait until a person approves it."""

    execute: Callable[..., Any]
    """Does the work, given the arguments by name. It returns a `ToolResult` or plain data, and may be a plain `def`."""

    async def start(self) -> None:
        """Called once, when the gateway starts."""

    async def close(self) -> None:
        """Called once, when the gateway stops."""

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> str:
        """Joins the cache key. Return something that changes with the data behind the result, such as a file's time."""
        return ""

    @cached_property
    def context_parameter(self) -> str | None:
        """The name of the parameter of `execute` that asks for a `ToolContext`."""
        parameters = inspect.signature(self.execute).parameters.values() if hasattr(self, "execute") else ()
        return next((p.name for p in parameters if ToolContext.__name__ in str(p.annotation)), None)

    async def run(self, arguments: Mapping[str, Any], ctx: ToolContext) -> ToolResult:
        """Call `execute`, with none of the executor's checks."""
        if self.context_parameter:
            ctx.workspace.mkdir(parents=True, exist_ok=True)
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
    description: str
    cache: bool
    cache_ttl: float
    cache_scope: CacheScope
    side_effects: bool
    cancellable: bool
    timeout: float
    approval: bool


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
            notes = (
                [note for note in get_args(hint)[1:] if isinstance(note, str)] if get_origin(hint) is Annotated else []
            )
            if description := next(iter(notes), descriptions.get(name)):
                hint = Annotated[hint, msgspec.Meta(description=description)]
            fields.append((name, hint) if parameter.default is parameter.empty else (name, hint, _default(parameter)))
        return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)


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
