"""Plugins: what one is, and the running ones with their hooks."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

from gateway.common.heavy import off_loop_if_heavy
from gateway.errors import ConfigError
from gateway.executor.additions import Additions
from gateway.executor.calls import ToolCall, trace_of
from gateway.formatters import plain
from gateway.toolspec import FunctionTool, Tool, ToolError, ToolOptions, ToolResult, in_thread

log = logging.getLogger("toolway")


@dataclass
class ModelRequest:
    """What `before_model` is given: one try at one upstream."""

    messages: list[dict[str, Any]]
    """A copy, in Chat's shape whatever the upstream's API. A hook may change it, or set another."""
    model: str
    upstream: str
    """Its name. A fallback is another try, with its own."""
    key: str | None = None
    """None where the gateway asks for no caller's sake."""
    user: str | None = None
    session_id: str | None = None
    context: Any = None


class Plugin:
    """Subclass it, and define what you need. Each of its methods but `tools` may be `async def` or a plain `def`."""

    name: str = ""
    """For messages. By default, the class's name."""
    Settings: type | None = None
    """A dataclass or a msgspec Struct that the configured settings must fit. Without one, they stay a dict."""
    prompt: str | None = None
    """Added to the system prompt in auto mode."""

    def __init__(self, settings: Any = None) -> None:
        self.settings = {} if settings is None else settings

    def tools(self) -> Iterable[Tool]:
        """Asked for once the plugin has started. Methods under `@tool` need not be listed."""
        return ()

    def start(self) -> Any:
        """Plugins start in their order."""

    def close(self) -> Any:
        """Those that started are closed in reverse."""

    def before_call(self, call: ToolCall) -> Any:
        """Return other arguments, or change `call.arguments`. Raise to refuse; the model reads a `ToolError`'s text."""

    def after_call(self, call: ToolCall, result: ToolResult) -> Any:
        """Return another `ToolResult`, or change this one. If it raises, the result is withheld."""

    def before_model(self, request: ModelRequest) -> Any:
        """Change `request.messages`, for this call alone. Raise to refuse; the client reads a `ToolError`'s text."""


class Plugins:
    """The plugins that have started."""

    def __init__(self, hook_seconds: float = 30) -> None:
        self._hook_seconds = hook_seconds
        self._started: list[Plugin] = []
        self.tools: list[Tool] = []
        """What they gave as they started."""

    def __iter__(self) -> Iterator[Plugin]:
        return iter(self._started)

    def __len__(self) -> int:
        return len(self._started)

    @property
    def prompts(self) -> list[str]:
        return [plugin.prompt for plugin in self._started if plugin.prompt]

    async def start(self, plugins: Sequence[Plugin]) -> None:
        for plugin in plugins:
            try:
                methods = _bind_tools(plugin)
                await invoke(plugin.start)
                self._started.append(plugin)
                self.tools += [*methods, *(plugin.tools() if callable(plugin.tools) else plugin.tools)]
                if not isinstance(plugin.prompt, str | None):
                    raise TypeError("prompt must be a string; to compute it, set self.prompt in start()")
            except Exception as error:
                raise ConfigError(f"The plugin {name_of(plugin)} failed to start: {error!r}") from error

    async def close(self) -> None:
        while self._started:
            plugin = self._started.pop()
            try:
                await invoke(plugin.close)
            except Exception:
                log.exception("The plugin %s failed to close", name_of(plugin))

    async def before_call(self, asked: ToolCall) -> ToolCall:
        """The call to go on with. Raises `ToolError` if a hook refuses it."""
        call = await _copy(asked)  # the model's own arguments are reported, whatever a hook adds
        for plugin in self._started:
            try:
                changed = await self._hook(plugin, "before_call", "refused the call", call)
            except ToolError as error:
                raise ToolError(Additions(asked.arguments, (await _copy(call)).arguments).mask(str(error))) from error
            if changed is not None:
                changed = changed.arguments if isinstance(changed, ToolCall) else changed
                if not isinstance(changed, Mapping):
                    raise ToolError(f"The plugin {name_of(plugin)} refused the call.")
                call.arguments = dict(changed)
        # A hook may keep what it was given, and must not be able to change a call once it is approved.
        return ToolCall(asked.name, (await _copy(call)).arguments, asked.ctx)

    async def after_call(self, call: ToolCall, result: ToolResult) -> ToolResult:
        for plugin in self._started:
            changed = await self._hook(plugin, "after_call", "withheld the result", call, result)
            if changed is not None:
                result = changed if isinstance(changed, ToolResult) else ToolResult(data=changed)
        return result

    @property
    def watch_models(self) -> bool:
        return any(_has_hook(plugin, "before_model") for plugin in self._started)

    async def before_model(self, request: ModelRequest) -> None:
        """Raises `ToolError` if a hook refuses it."""
        for plugin in self._started:
            changed = await self._hook(plugin, "before_model", "refused the request", request)
            if isinstance(changed, ModelRequest):
                request.messages = changed.messages
            elif isinstance(changed, list):
                request.messages = changed
            elif changed is not None:
                raise ToolError(f"The plugin {name_of(plugin)} refused the request.")

    async def _hook(self, plugin: Plugin, hook: str, outcome: str, *args: Any) -> Any:
        if not _has_hook(plugin, hook):
            return None
        try:
            async with asyncio.timeout(self._hook_seconds) as limit:
                return await invoke(getattr(plugin, hook), *args)
        except ToolError:
            raise
        except (Exception, SystemExit) as error:
            log.warning("%s of the plugin %s raised %s", hook, name_of(plugin), trace_of(error))
            if limit.expired():
                cause = f"it took more than {self._hook_seconds:g} s (limits.tool_seconds)."
            else:  # the message of another hook's error could quote what it was meant to remove
                cause = (hook == "before_call" and str(error)) or type(error).__name__
            raise ToolError(f"The plugin {name_of(plugin)} {outcome}: {cause}") from error


def _has_hook(plugin: Plugin, hook: str) -> bool:
    return getattr(getattr(plugin, hook), "__func__", None) is not getattr(Plugin, hook)


def name_of(plugin: Plugin) -> str:
    return plugin.name or type(plugin).__name__


def _bind_tools(plugin: Plugin) -> list[Tool]:
    """The methods under `@tool`, which saw plain functions, as tools of this instance."""
    tools: list[Tool] = []
    for name, member in inspect.getmembers_static(type(plugin), lambda member: isinstance(member, FunctionTool)):
        if "self" in inspect.signature(member.execute).parameters:
            options = {option: value for option, value in vars(member).items() if option in ToolOptions.__annotations__}
            tools.append(FunctionTool(MethodType(member.execute, plugin), **options))
            setattr(plugin, name, tools[-1])
    return tools


async def invoke(method: Callable[..., Any], *args: Any) -> Any:
    """Call a user's `async def`, or in a thread their plain `def`."""
    value = method(*args) if inspect.iscoroutinefunction(method) else await in_thread(lambda: method(*args))
    return await value if inspect.isawaitable(value) else value  # also an async function behind a plain decorator


async def _copy(call: ToolCall) -> ToolCall:
    return ToolCall(call.name, await off_loop_if_heavy(call.arguments, lambda: plain(call.arguments)), call.ctx)
