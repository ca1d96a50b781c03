"""Finding the tools and plugins in a file, a module or an entry point."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import msgspec.inspect

from gateway.config import PluginSettings
from gateway.core.decoding import explain
from gateway.errors import ConfigError
from gateway.executor.plugins import Plugin
from gateway.toolspec import Tool

ENTRY_POINTS = "toolway.plugins"


def load(entry: PluginSettings) -> list[Tool | type[Tool] | Plugin]:
    """Every `Tool` and `Plugin` at the source's top level. A tool's class stays one, since a plugin may make it."""
    try:
        source = _import(entry.source)
        members = _members(source) if isinstance(source, ModuleType) else [source]
        found = [prepare(each, entry) for each in members]
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"The plugin {entry.source} failed to load{_where(error)}: {error!r}") from error
    if not found:
        raise ConfigError(f"The plugin {entry.source} defines no Tool and no Plugin at its top level.")
    if entry.settings and not any(isinstance(each, Plugin) for each in found):
        raise ConfigError(f"The plugin {entry.source} is given settings, but has no Plugin class to take them.")
    return found


def prepare(found: Any, entry: PluginSettings) -> Tool | type[Tool] | Plugin:
    """A plugin as an instance that has its settings, however its `__init__` is written. A tool as it is."""
    if isinstance(found, Tool) or (inspect.isclass(found) and issubclass(found, Tool)):
        return found
    if inspect.isclass(found) and issubclass(found, Plugin):
        if _takes_settings(found):
            return found(_settings(found, entry))
        found = found()
    if not isinstance(found, Plugin):
        raise ConfigError(f"The plugin {entry.source} is neither a Tool, a Plugin nor a module.")
    if entry.settings or not getattr(found, "settings", None):
        found.settings = _settings(type(found), entry)
    return found


def instances(tools: Sequence[Tool | type[Tool]]) -> list[Tool]:
    """Each tool once. A class with no instance among them is given one."""
    distinct = {id(each): each for each in tools}.values()  # one plugin may import another's tool
    made = {id(type(each)) for each in distinct}
    return [_make(each) if isinstance(each, type) else each for each in distinct if id(each) not in made]


def _make(kind: type[Tool]) -> Tool:
    try:
        return kind()
    except Exception as error:
        raise ConfigError(
            f"The tool {kind.__module__}.{kind.__qualname__} could not be made with no arguments: {error!r}. "
            "Put an instance at the top level, or return one from a plugin's tools()."
        ) from error


def _import(source: str) -> Any:
    if source.endswith(".py"):
        return _import_file(Path(source))
    if points := importlib.metadata.entry_points(group=ENTRY_POINTS, name=source):
        return points[source].load()
    _search_last(Path.cwd())  # which `python -m` has on its path, and an installed command does not
    return importlib.import_module(source)


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"The plugin {path} does not exist.")
    # Its own name could hide a real module, as `email.py` would.
    spec = importlib.util.spec_from_file_location(f"toolway_plugin_{path.stem}", path)
    assert spec
    assert spec.loader
    _search_last(path.absolute().parent)  # so that it can import the files beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _members(module: ModuleType) -> list[Any]:
    public = {id(value): value for name, value in vars(module).items() if not name.startswith("_")}.values()
    members = [value for value in public if _is_member(value)]
    classes = [each for each in members if inspect.isclass(each)]

    def stands_alone(kind: type) -> bool:
        """Not imported as a base, and with no instance or subclass of its own here."""
        if kind.__module__.partition(".")[0] != module.__name__.partition(".")[0]:
            return False
        if any(type(each) is kind for each in members):
            return False
        if issubclass(kind, Tool) and hasattr(kind, "name"):
            return True
        return not any(kind in other.__mro__[1:] for other in classes)

    return [each for each in members if not inspect.isclass(each) or stands_alone(each)]


def _is_member(value: Any) -> bool:
    return issubclass(value, Tool | Plugin) if inspect.isclass(value) else isinstance(value, Tool | Plugin)


def _takes_settings(kind: type[Plugin]) -> bool:
    """Unlike `__init__(self, limit=5)`, whose parameter is its own."""
    first = next(iter(inspect.signature(kind).parameters.values()), None)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        return False
    return first.name == "settings" or first.default is first.empty


def _settings(kind: type[Plugin], entry: PluginSettings) -> Any:
    if kind.Settings:
        if (fields := getattr(msgspec.inspect.type_info(kind.Settings), "fields", None)) is None:
            raise ConfigError(f"The plugin {entry.source}: its Settings must be a dataclass or a msgspec Struct.")
        # msgspec passes over a misspelt setting of a dataclass in silence.
        if unknown := entry.settings.keys() - {field.encode_name for field in fields}:
            raise ConfigError(f"The plugin {entry.source}: settings.{min(unknown)} is not a known field")
    try:
        return msgspec.convert(entry.settings, kind.Settings or dict, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The plugin {entry.source}: {' '.join(explain(error, 'settings'))}") from None


def _where(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f" at line {error.lineno}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" at line {frames[0].lineno}" if frames else ""
