"""Reading toolway.yaml and the environment into plain data, with errors that say where the fault is."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
import yaml

from gateway.config.section import KEY_CHARS, KEY_TOO_SHORT
from gateway.core.decoding import explain
from gateway.errors import ConfigError

T = TypeVar("T")

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_UNQUOTED = re.compile(r"expected `str( \| null)?`, got `(int|float|bool)`")
_UPSTREAM_VARIABLES = {
    "base_url": ("LLM_BASE_URL", "AI_API_BASE"),
    "api_key": ("LLM_API_KEY", "AI_API_KEY"),
    "default_model": ("LLM_MODEL", "AI_MODEL"),
    "context_tokens": ("LLM_CONTEXT_TOKENS",),
    "apis": ("LLM_APIS",),
}
_TOP_VARIABLES = {"TOOLWAY_REDIS_URL": "redis_url", "TOOLWAY_SECRET_KEY": "secret_key"}
_SECTION_VARIABLES = {"TOOLWAY_QDRANT_URL": ("rag", "qdrant_url"), "TOOLWAY_LEDGER_URL": ("ledger", "url")}


@dataclass(repr=False)
class ConfigSource:
    name: str
    folder: Path
    data: dict[str, Any]
    upstream_from_environment: bool = False

    @classmethod
    def read(cls, path: Path | None, environ: Mapping[str, str] | None) -> "ConfigSource":
        given = os.environ if environ is None else environ
        variables = {name: value.strip() for name, value in given.items() if value.strip()}
        file = path or Path("toolway.yaml")
        data = _read_yaml(file) if path or file.exists() else {}
        source = cls(str(file), file.absolute().parent, {})
        # A heading with nothing under it is the same as no heading.
        source.data = {
            name: source._expand(value, name, variables) for name, value in data.items() if value is not None
        }
        source._fill_from(variables)
        return source

    def _fill_from(self, variables: Mapping[str, str]) -> None:
        """What the file leaves out."""
        data = self.data
        if not data.get("upstreams") and (upstream := _upstream_from(variables)):
            data["upstreams"] = [upstream]
            self.upstream_from_environment = True
        key = variables.get("TOOLWAY_API_KEY")
        if key and not data.get("keys"):
            if len(key) < KEY_CHARS:
                raise ConfigError(f"TOOLWAY_API_KEY {KEY_TOO_SHORT}")
            data["keys"] = [{"name": "default", "key": key, "admin": True}]
        for variable, setting in _TOP_VARIABLES.items():
            if variable in variables:
                data.setdefault(setting, variables[variable])
        for variable, (heading, setting) in _SECTION_VARIABLES.items():
            if variable in variables:
                section = data.setdefault(heading, {})
                if isinstance(section, dict) and not section.get(setting):
                    section[setting] = variables[variable]

    def convert(self, to: type[T]) -> T:
        try:  # not strict, because `${VAR}` makes text of numbers
            return msgspec.convert(self.data, to, strict=False, dec_hook=self._path)
        except msgspec.ValidationError as error:
            raise ConfigError(self._explain(error, to)) from None

    def locate(self, plugin: str) -> str:
        return str(self.path_of(plugin)) if plugin.endswith(".py") else plugin

    def path_of(self, text: str) -> Path:
        return self.folder / Path(text).expanduser()

    def _path(self, kind: type, value: Any) -> Path:
        if not isinstance(value, str):
            raise TypeError("Expected a path")
        return self.path_of(value)

    def _explain(self, error: msgspec.ValidationError, to: type) -> str:
        field, problem = explain(error)
        if self.upstream_from_environment and field.startswith("upstreams"):
            named = next((names[0] for name, names in _UPSTREAM_VARIABLES.items() if name in str(error)), "LLM_*")
            return f"{named} {problem}"
        if field.endswith("base_url") and problem == "is missing":
            problem += "; set it, or remove upstreams and set LLM_BASE_URL"
        elif field == "approvals.webhook":
            problem += (
                "; write `webhooks: [{url: URL, secret: SECRET}]` at the top level. "
                "Its events are signed, and have the approval under `data`"
            )
        elif problem == "is not a known field" and (meant := _nearest_field(to, field)):
            problem += f"; did you mean {meant}?"
        elif _UNQUOTED.search(problem):
            problem += "; put it in quotes"
        return f"{self.name}: {self._name_entries(field) or 'the configuration'} {problem}"

    def _name_entries(self, field: str) -> str:
        """msgspec writes `[...]` for the key of a mapping, so say which keys it could be."""
        section, found, rest = field.partition("[...]")
        entries = self.data.get(section)
        if not found or not isinstance(entries, dict):
            return field
        member = re.split(r"[.\[]", rest.lstrip("."))[0]
        names = [str(name) for name, entry in entries.items() if isinstance(entry, dict) and member in entry]
        return f"{section}.{'|'.join(names or map(str, entries))}{rest}"

    def _expand(self, value: Any, where: str, variables: Mapping[str, str]) -> Any:
        """Expand after parsing, so that a variable's value is never read as YAML."""
        if isinstance(value, dict):
            return {name: self._expand(item, f"{where}.{name}", variables) for name, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item, f"{where}[{index}]", variables) for index, item in enumerate(value)]

        def replace(found: re.Match[str]) -> str:
            if found[1]:
                return found[0][1:]
            text = variables.get(found[2], found[3])
            if text is None:
                raise ConfigError(f"{self.name}: {where} uses ${{{found[2]}}}, which is not set in the environment")
            return text

        return _VARIABLE.sub(replace, value) if isinstance(value, str) else value


def _nearest_field(section: type, path: str) -> str | None:
    """The setting that the last part of a path, such as `keys[0].tool`, is most like."""
    *parents, name = re.sub(r"\[.*?\]", "", path).split(".")
    fields = _fields(section)
    for parent in parents:
        fields = _fields(fields.get(parent))
    return next(iter(get_close_matches(name, fields, n=1)), None)


def _fields(kind: Any) -> dict[str, Any]:
    """Those of a section, which may be optional, or the items of a list or a mapping."""
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(kind)}
    return next(filter(None, map(_fields, get_args(kind))), {})


def _upstream_from(variables: Mapping[str, str]) -> dict[str, Any]:
    upstream: dict[str, Any] = {
        setting: variables[name]
        for setting, names in _UPSTREAM_VARIABLES.items()
        for name in reversed(names)
        if name in variables
    }
    if "apis" in upstream:
        upstream["apis"] = re.findall(r"[^\s,\[\]\"']+", upstream["apis"].lower())
    if "base_url" in upstream:
        return upstream
    if stray := [name for name in ("LLM_API_KEY", "LLM_MODEL") if name in variables]:
        raise ConfigError(f"{stray[0]} is set, but LLM_BASE_URL is not; set it to the provider's URL")
    return {}


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where YAML would drop the first, and reads a date as the text that it is."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        "tag:yaml.org,2002:timestamp": yaml.SafeLoader.construct_yaml_str
    }


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        data = yaml.load(file.read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{file}, line {line}: {_yaml_problem(error)}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if data is not None and not isinstance(data, dict):
        raise ConfigError(f"{file} must hold settings such as `upstreams:` at its top level")
    return data or {}


def _yaml_problem(error: yaml.MarkedYAMLError) -> str:
    problem = str(error.problem)
    mark = error.problem_mark
    lines = (mark.buffer or "").splitlines()[max(mark.line - 1, 0) : mark.line + 1] if mark else []
    if re.search(r"(alias|tag|handle) '", problem):  # this quotes the value
        return "a value that begins with * or ! must be in quotes, unless it is an alias"
    if "'{'" in problem:
        return problem + '; inside {...} or [...], put "${VAR}" in quotes'
    if r"'\t'" in problem:
        return "it has a tab; indent with spaces"
    if any("\N{NO-BREAK SPACE}" in line for line in lines):
        return f"{problem}; this line or the one before has a no-break space, so type a plain one"
    return problem
