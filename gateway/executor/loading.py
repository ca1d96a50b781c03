"""Finding the tools and plugins in a file, a module or an entry point."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import msgspec.inspect

from gateway.config import PluginSettings
from gateway.errors import ConfigError
from gateway.executor.plugins import Plugin
from gateway.protocol.decoding import explain
from gateway.toolspec import Tool

ENTRY_POINTS = "toolway.plugins"


def load(entry: PluginSettings) -> list[Tool | Plugin]:
    """Every `Tool` and `Plugin` at the source's top level. A class with no instance there is given one."""
    try:
        source = _import(entry.source)
        found = [_instance(each, entry) for each in (_members(source) if isinstance(source, ModuleType) else [source])]
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"The plugin {entry.source} failed to load{_where(error)}: {error!r}") from error
    if not found:
        raise ConfigError(f"The plugin {entry.source} defines no Tool and no Plugin at its top level.")
    if entry.settings and not any(isinstance(each, Plugin) for each in found):
        raise ConfigError(f"The plugin {entry.source} is given settings, but has no Plugin class to take them.")
    return found


def _import(source: str) -> Any:
    if source.endswith(".py"):
        return _import_file(Path(source))
    if points := importlib.metadata.entry_points(group=ENTRY_POINTS, name=source):
        return points[source].load()
    return importlib.import_module(source)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"The plugin {path} does not exist.")
    # Its own name could hide a real module, as `email.py` would.
    spec = importlib.util.spec_from_file_location(f"toolway_plugin_{path.stem}", path)
    assert spec
    assert spec.loader
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import the files beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _members(module: ModuleType) -> list[Any]:
    public = {id(value): value for name, value in vars(module).items() if not name.startswith("_")}.values()
    instances = [value for value in public if isinstance(value, Tool | Plugin)]
    classes = [value for value in public if inspect.isclass(value) and issubclass(value, Tool | Plugin)]

    def stands_alone(kind: type) -> bool:
        """Not imported as a base, and with no instance or subclass of its own here."""
        if kind.__module__.partition(".")[0] != module.__name__.partition(".")[0]:
            return False
        if any(type(each) is kind for each in instances):
            return False
        if issubclass(kind, Tool):
            return hasattr(kind, "name") or not any(kind in other.__mro__[1:] for other in classes)
        return not any(kind in other.__mro__[1:] for other in classes)

    return [value for value in public if value in instances or (value in classes and stands_alone(value))]


def _instance(found: Any, entry: PluginSettings) -> Tool | Plugin:
    if isinstance(found, Plugin) and entry.settings:
        found.settings = _settings(type(found), entry)
    if inspect.isclass(found):
        found = found(_settings(found, entry)) if issubclass(found, Plugin) and _takes_settings(found) else found()
    if not isinstance(found, Tool | Plugin):
        raise ConfigError(f"The plugin {entry.source} is neither a Tool, a Plugin nor a module.")
    return found


def _takes_settings(kind: type[Plugin]) -> bool:
    return bool(inspect.signature(kind).parameters)


def _settings(kind: type[Plugin], entry: PluginSettings) -> Any:
    if kind.Settings and (unknown := entry.settings.keys() - set(_fields(kind.Settings))):
        raise ConfigError(f"The plugin {entry.source}: settings.{min(unknown)} is not a known field")
    try:
        return msgspec.convert(entry.settings, kind.Settings or dict, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The plugin {entry.source}: {' '.join(explain(error, 'settings'))}") from None


def _fields(shape: type) -> list[str]:
    """msgspec passes over a misspelt setting of a dataclass in silence."""
    return [field.encode_name for field in getattr(msgspec.inspect.type_info(shape), "fields", ())]


def _where(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f" at line {error.lineno}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" at line {frames[0].lineno}" if frames else ""
