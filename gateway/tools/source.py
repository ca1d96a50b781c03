"""Where tools come from: the gateway itself, a module of plugins, an API or an MCP server.

A source puts the tools that everybody sees into the registry. Those that it shows to one user, it keeps to itself, and
the registry asks for them when it makes that user's view.
"""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import msgspec

from gateway.toolspec import Tool, ToolContext

log = logging.getLogger("toolway")

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_MAX_NAME = 64


class Viewer(NamedTuple):
    """One user of one key, in one private place."""

    key: str
    user: str | None
    place: Path

    @classmethod
    def of(cls, ctx: ToolContext) -> "Viewer":
        return cls(ctx.key, ctx.user, ctx.workspace)


class LeftOut(NamedTuple):
    """A tool that cannot be offered."""

    source: str
    """Such as `MCP server git`."""
    tool: str
    """As its source names it."""
    reason: str

    def warn(self) -> None:
        log.warning("The tool %r of the %s is left out: %s", self.tool, self.source, self.reason)


class Source:
    def __init__(self, kind: Literal["gateway", "module", "API", "MCP server"], name: str) -> None:
        self.kind = kind
        self.name = name
        self.left_out: list[LeftOut] = []
        self.is_per_user = False
        """It may list other tools to each user."""
        self.has_sign_in = False
        """Each user must sign in to it, in a browser."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def is_personal(self) -> bool:
        """Whether a caller may see other tools than the registry has of it."""
        return False

    def name_of(self, name: str) -> str:
        """Ours, for what an API or a server calls so."""
        return alias(self.name, name)

    async def discover(self, ctx: ToolContext) -> None:
        """Get the list of the user who is calling."""

    def tools_for(self, viewer: Viewer) -> Sequence[Tool] | None:
        """Those that this caller sees in place of the registry's, as they were last discovered."""
        return None

    def stand_in(self, viewer: Viewer, name: str) -> Tool | None:
        """For a tool that may be one of its own, if it has shown this caller no list. Calling it says why."""
        return None

    async def lacks_sign_in(self, ctx: ToolContext) -> bool:
        """Asked only if it `has_sign_in`."""
        return False

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        """These are now all the tools that cannot be offered. Each is logged once."""
        known = set(self.left_out)
        self.left_out = [LeftOut(str(self), tool, reason) for tool, reason in reasons.items()]
        for each in self.left_out:
            if each not in known:
                each.warn()


class Registry(Protocol):
    def add(self, tool: Tool, source: Source, /) -> object: ...
    def remove(self, name: str, /) -> object: ...


BUILT_IN = Source("gateway", "built-ins")


def source_by_code(tool: Tool) -> Source:
    """Of a tool that is written in Python: the module that defines it."""
    maker = vars(tool).get("execute") or type(tool)
    module = getattr(maker, "__module__", None) or type(tool).__module__
    if module.startswith("gateway."):
        return BUILT_IN
    return _module(module)


@cache
def _module(name: str) -> Source:
    return Source("module", name)


def is_legal_name(name: str) -> bool:
    return 0 < len(name) <= _MAX_NAME and not _ILLEGAL.search(name)


def alias(source: str, tool: str) -> str:
    """`SOURCE__TOOL`, with a hash of both names where that is illegal, or could also be another source's."""
    name = f"{source}__{tool}"
    if is_legal_name(name) and name.index("__") == len(source):
        return name
    digest = hashlib.sha256(msgspec.json.encode([source, tool])).hexdigest()[:8]
    return f"{_ILLEGAL.sub('_', name)[: _MAX_NAME - len(digest) - 1]}_{digest}"
