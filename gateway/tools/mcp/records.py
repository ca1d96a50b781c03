"""What the MCP client needs kept in the store, which lies above this package."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

Audience = Literal["everybody", "user", "place"]
"""To whom a server has listed a definition."""

INSTRUCTIONS = "(instructions)"
"""In place of a tool's name, for what a server says of all its tools."""


class Definition(NamedTuple):
    name: str
    """The tool's, as we offer it."""
    body: Mapping[str, Any]
    digest: str


class ServerRecords(Protocol):
    """Of one server. Each method may raise `UnavailableError`."""

    async def review(self, definitions: list[Definition], audience: Audience) -> set[str]:
        """Put those that are new or changed on record. Returns the digests of all that are accepted."""

    async def accepted(self, digests: Iterable[str]) -> set[str]:
        """Of some that are withheld here, and that the server still lists."""

    async def issuer(self, client: str, found: str | None = None) -> str | None:
        """The authorization server of a configured client. The first that is `found` stays."""
