"""Write the pages of docs/reference/ from the code: python -m scripts.reference"""

import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import typer
from docstring_parser.attrdoc import AttributeDocstrings
from msgspec import inspect as types

from gateway import cli
from gateway.assembly.toolbox import TOOL_SETTINGS
from gateway.config import Config
from gateway.executor.registry import ToolPolicy

DOCS = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Generated from the code. Change that, and run: python -m scripts.reference -->"

CONFIGURATION = """\
# Configuration

No file is needed: a few [environment variables](#environment-variables) define one upstream and one key. For the rest,
write `toolway.yaml` in the working directory, or name another file with `--config`. Every section is optional.

```yaml
upstreams:
  - base_url: https://api.deepseek.com/v1
    api_key: ${DEEPSEEK_KEY}
    default_model: deepseek-flash
agents:
  analyst: {tools: [data_analysis, "file_*"], system_prompt_extra: Be brief.}
keys:
  - {name: ops, key: "${ADMIN_KEY}", admin: true}
```

- `${VAR}` is a variable's value, `${VAR:-text}` has a default, and `$${VAR}` is left as `${VAR}`. Inside `{…}` or
  `[…]`, put it in quotes.
- Paths are relative to the file.
- An unknown setting, a bad value or an unset variable stops start-up with a message that names it.
- [`toolway check`](commands.md#toolway-check) reads the file and tries everything that it names."""

VARIABLES = {
    "LLM_BASE_URL AI_API_BASE": "The `base_url` of one upstream, where the file has no `upstreams`.",
    "LLM_API_KEY AI_API_KEY": "Its `api_key`, if it needs one.",
    "LLM_MODEL AI_MODEL": "Its `default_model`.",
    "LLM_APIS": "Its `apis`, separated by commas.",
    "LLM_CONTEXT_TOKENS": "Its `context_tokens`.",
    "TOOLWAY_API_KEY": "An admin key named `default`, where the file has no `keys`.",
    "TOOLWAY_SECRET_KEY": "`secret_key`, where the file has none. Replicas must share it.",
    "TOOLWAY_REDIS_URL": "`redis_url`, where the file has none.",
    "TOOLWAY_LEDGER_URL": "`ledger.url`, where the file has none.",
    "TOOLWAY_QDRANT_URL": "`rag.qdrant_url`, where the file has none.",
    "TOOLWAY_LOG_FORMAT": "`text` or `json`. By default, text on a terminal and JSON elsewhere.",
    "OTEL_EXPORTER_OTLP_ENDPOINT": "Sends traces to this collector, over HTTP. It needs the `otel` extra.",
    "OTEL_TRACES_EXPORTER": "`otlp`, `console` or `none`.",
    "OTEL_SDK_DISABLED": "`true` sends no traces.",
    "HTTPS_PROXY HTTP_PROXY NO_PROXY": "The proxy on the way to upstreams.",
    "XDG_CACHE_HOME": "The local model is kept in its folder `toolway`. By default it is `~/.cache`.",
}

COMMANDS = """\
# Commands

To use an agent from a terminal, or to look after a gateway, run `toolway`. After `make run` it is in `.venv/bin`.

```sh
toolway run "Which region sold most in sales.csv?" --workspace ./data > answer.txt   # one task
toolway chat --session notes                                                         # a conversation
toolway check                                                                        # find what is wrong
```

Only `serve` starts a server. The others need none, and work beside one that is running on the same
[configuration](configuration.md).

`run` and `chat` act as an admin under the key name `default`, and ask you for any approval. With no terminal to ask on,
they say what is waiting, and you can decide it through a server on the same store. They spell out control characters,
as in `\\u001b`, so that a model's text cannot drive your terminal."""

_PLAIN = {types.BoolType: "boolean", types.IntType: "integer", types.FloatType: "number", types.StrType: "text"}
_SHARED = ("config", "verbose")


def configuration() -> Iterator[str]:
    yield CONFIGURATION
    yield "## Environment variables"
    yield "An empty variable counts as unset. `OPENAI_BASE_URL` is never read, since clients point it at the gateway."
    yield table(["Variable", "Meaning"], ([codes(names.split()), text] for names, text in VARIABLES.items()))
    yield from section("", Config)
    yield from section("tools.NAME", ToolPolicy)
    for name, settings in TOOL_SETTINGS.items():
        yield from section(f"tools.{name}", settings)


def section(path: str, settings: type) -> Iterator[str]:
    """A table of the settings, and then those of the sections inside it."""
    info = types.type_info(settings)
    assert isinstance(info, types.StructType)
    meanings = AttributeDocstrings().get_attr_docs(settings)
    rows, inner = [], []
    for field in info.fields:
        if field.name not in meanings:
            raise SystemExit(f"{settings.__name__}.{field.name} needs a docstring under it.")
        name, found = f"`{field.encode_name}`", section_in(field.type, f"{path}.{field.encode_name}".lstrip("."))
        if found:
            inner.append(found)
        if target := (found[0] if found else "tools.NAME" if (path, field.name) == ("", "tools") else None):
            name = f"[{name}](#{anchor(target)})"
        rows.append([name, kind(field.type), default(field), meanings[field.name][0]])
    yield f"## `{path}`" if path else "## The top level"
    if path and settings.__doc__:
        yield inspect.cleandoc(settings.__doc__)
    yield table(["Setting", "Type", "Default", "Meaning"], rows)
    for each in inner:
        yield from section(*each)


def section_in(info: types.Type, path: str) -> tuple[str, type] | None:
    match info:
        case types.StructType():
            return path, info.cls
        case types.ListType():
            return section_in(info.item_type, f"{path}[]")
        case types.DictType():
            return section_in(info.value_type, f"{path}.NAME")
        case types.UnionType():
            return next(filter(None, (section_in(each, path) for each in info.types)), None)
    return None


def kind(info: types.Type) -> str:
    match info:
        case types.UnionType():
            return " or ".join(kind(each) for each in info.types if not isinstance(each, types.NoneType))
        case types.LiteralType():
            return codes(info.values)
        case types.CollectionType(item_type=types.StructType()):
            return "list"
        case types.CollectionType():
            return f"list of {kind(info.item_type)}"
        case types.DictType() | types.StructType():
            return "mapping"
        case types.CustomType():
            return info.cls.__name__.lower()
        case types.IntType(le=int(most)) if most < 10_000:
            return f"integer, {info.ge or 0} to {most}"
    return _PLAIN.get(type(info), "any")


def default(field: types.Field) -> str:
    if field.required:
        return "required"
    value = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    if value in (None, [], (), {}) or isinstance(value, msgspec.Struct):
        return ""
    if isinstance(value, int) and value and value % 2**20 == 0:
        return f"`{value}` ({value // 2**20} MiB)"
    return f"`{value if isinstance(value, str | Path) else json.dumps(value)}`"


def commands() -> Iterator[str]:
    root: Any = typer.main.get_command(cli.app)
    found = list(leaves("toolway", root))
    yield COMMANDS
    yield table(["Command", "Does"], ([f"[`{name}`](#{anchor(name)})", summary(each)] for name, each in found))
    yield "## Common options"
    yield "`--config` and `-v` go before or after the subcommand, and `--help` describes any command."
    yield parameters(root.params)
    for name, command in found:
        own = [each for each in command.params if each.name not in _SHARED]
        arguments = [placeholder(each) for each in own if each.param_type_name == "argument"]
        yield f"## `{name}`"
        if arguments:
            yield f"```text\n{' '.join([name, '[OPTIONS]', *arguments])}\n```"
        yield inspect.cleandoc(command.help)
        if own:
            yield parameters(own)


def leaves(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from leaves(f"{name} {word}", inner)


def summary(command: Any) -> str:
    return str(command.help).split("\n")[0].split(". ")[0].rstrip(".")


def parameters(params: Iterable[Any]) -> str:
    rows = []
    for each in params:
        if each.param_type_name == "argument":
            usage = placeholder(each)
        else:
            usage = ", ".join(each.opts) + ("" if each.is_flag or each.count else f" {placeholder(each)}")
        default_note = f" Default: `{each.default}`." if each.default else ""
        rows.append([f"`{usage}`", f"{each.help}{default_note}"])
    return table(["Option", "Meaning"], rows)


def placeholder(parameter: Any) -> str:
    return str(parameter.metavar or parameter.name.upper())


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, rows)])


def codes(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def anchor(heading: str) -> str:
    return heading.lower().replace(" ", "-").translate(str.maketrans("", "", ".[]"))


def pages() -> dict[Path, str]:
    parts = {"configuration.md": configuration(), "commands.md": commands()}
    return {DOCS / name: "\n\n".join([NOTICE, *blocks]) + "\n" for name, blocks in parts.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
