"""The definitions that each MCP server has listed, so that a change is noticed once, by whichever replica sees it.

| record, under the owner `mcp-server:1:NAME` | holds |
|---|---|
| `version:DIGEST` | A `Version` of one tool's definition |
| `latest:AUDIENCE:TOOL` | The digest of that tool's latest |
| `listed:AUDIENCE` | That the server has given a first list, which is taken on trust |
| `issuer:CLIENT` | The authorization server of a configured OAuth client |
"""

import difflib
import time
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from gateway.common.redaction import Secrets
from gateway.core.encoding import canonical
from gateway.errors import ConflictError
from gateway.records.ledger import Ledger
from gateway.store import Change, Store
from gateway.tools.mcp.records import Audience, Definition

_NAMES_AT_A_TIME = 500
_NOBODY = "toolway"
"""As the key of an event that no caller has caused."""


class Version(msgspec.Struct):
    digest: str
    tool: str
    body: Any
    """None for one that a single caller was shown, unless the operator has to accept it."""
    before: Any
    """The accepted body that it replaces, where that is known."""
    is_new: bool
    is_accepted: bool
    seen_at: float
    is_first: bool = False
    """It was on the server's first list."""
    is_superseded: bool = False
    """The server has listed another before this was accepted, so nobody is to accept it now."""


class DefinitionChange(msgspec.Struct):
    id: str
    """Names this very definition, for `accept`."""
    tool: str
    """The tool's name, or `(instructions)` for the server's instructions."""
    is_new: bool
    """The server had no tool of this name before."""
    withheld: bool
    """The server is pinned, and nobody has accepted this yet."""
    seen_at: float
    """When it was first listed, in seconds since 1970."""
    diff: str | None
    """A unified diff from the accepted definition. Null where only one caller was shown it, and nothing is pinned."""


class Definitions:
    """Of one server."""

    def __init__(self, server: str, is_pinned: bool, store: Store, ledger: Ledger, secrets: Secrets) -> None:
        self._server = server
        self._is_pinned = is_pinned
        self._store = store
        self._ledger = ledger
        self._secrets = secrets
        self._owner = f"mcp-server:1:{server}"

    # For the client

    async def review(self, definitions: list[Definition], audience: Audience) -> set[str]:
        if not definitions:
            return set()
        while True:  # until no other replica comes between
            change, news, accepted = await self._compared(definitions, audience)
            if not change.records:
                return accepted
            if await self._store.commit(change):
                await self._audit(news)
                return accepted

    async def _compared(
        self, definitions: list[Definition], audience: Audience
    ) -> tuple[Change, list[Version], set[str]]:
        """A private place's list is compared with everybody's, and changes nothing about that."""
        line = "everybody" if audience == "place" else audience
        marker = f"listed:{line}"
        pointers = {each.name: f"latest:{line}:{each.name}" for each in definitions}
        stored = await self._get([marker, *pointers.values(), *(_name(each.digest) for each in definitions)])
        change = Change(self._owner)
        is_first = audience != "place" and marker not in stored
        if is_first:
            change.expect(marker, None).put(marker, b"1")
        news = []
        accepted = set()
        for definition in definitions:
            record = _name(definition.digest)
            pointer = pointers[definition.name]
            latest = stored.get(pointer, b"").decode()
            version = _decode(stored.get(record))
            has_come_back = audience == "everybody" and latest != definition.digest
            if version is None or has_come_back:
                earlier_value = await self._store.value(self._owner, _name(latest)) if latest else None
                earlier = _decode(earlier_value)
                version = self._version(definition, audience, version, earlier, is_first)
                news.append(version)
                change.expect(record, stored.get(record)).put(record, msgspec.json.encode(version))
                if audience != "place":
                    change.expect(pointer, stored.get(pointer)).put(pointer, definition.digest.encode())
                if audience == "everybody" and earlier_value and earlier and not earlier.is_accepted:
                    _supersede(earlier_value, True, change)
            if version.is_accepted:
                accepted.add(version.digest)
        return change, news, accepted

    def _version(
        self, definition: Definition, audience: Audience, known: Version | None, earlier: Version | None, is_first: bool
    ) -> Version:
        body = None
        before = None
        if audience == "everybody" or self._is_pinned:
            body = self._secrets.redact_data(dict(definition.body))
            if earlier:
                before = earlier.body if earlier.is_accepted else earlier.before
        is_new = earlier is None or (earlier.is_new and not earlier.is_accepted)
        is_accepted = is_first or not self._is_pinned or bool(known and known.is_accepted)
        return Version(definition.digest, definition.name, body, before, is_new, is_accepted, time.time(), is_first)

    async def _audit(self, news: list[Version]) -> None:
        first = [version.tool for version in news if version.is_first]
        if first:
            action = f"The MCP server {self._server} gave its first list"
            arguments: dict[str, Any] = {"server": self._server, "change": "first", "tools": first}
            await self._ledger.keep_event("definition", _NOBODY, action=action, arguments=arguments)
            return
        for change in map(self._change, news):
            word = "new" if change.is_new else "changed"
            arguments = {"server": self._server, "change": word, "withheld": change.withheld, "diff": change.diff}
            action = f"The MCP server {self._server} has a {word} definition"
            await self._ledger.keep_event(
                "definition", _NOBODY, action=action, tool_name=change.tool, arguments=arguments
            )

    async def accepted(self, digests: Iterable[str]) -> set[str]:
        stored = await self._get([_name(digest) for digest in digests])
        accepted = set()
        for value in stored.values():
            version = msgspec.json.decode(value, type=Version)
            if version.is_accepted:
                accepted.add(version.digest)
            elif version.is_superseded:  # not for this replica, whose server still lists it
                await self._store.commit(_supersede(value, False, Change(self._owner)))
        return accepted

    async def issuer(self, client: str, found: str | None = None) -> str | None:
        name = f"issuer:{client}"
        if found:
            await self._store.commit(Change(self._owner).expect(name, None).put(name, found.encode()))
        stored = await self._store.value(self._owner, name)
        return stored.decode() if stored else None

    # For the operator

    async def changes(self) -> list[DefinitionChange]:
        """Since the first list. Those that are withheld come first, and then the newest."""
        changes = [self._change(version) for version in await self._versions() if not version.is_first]
        return sorted(changes, key=lambda change: (not change.withheld, -change.seen_at, change.tool))

    async def accept(self, ids: Collection[str] | None = None) -> list[DefinitionChange]:
        """Those with these ids, or else all that are withheld."""
        versions = {version.digest: version for version in await self._versions()}
        if ids is not None and not versions.keys() >= set(ids):
            problem = "A definition has changed again, or its id is wrong. Nothing was accepted; read the changes anew."
            raise ConflictError(problem, param="ids")
        chosen = [versions[digest] for digest in dict.fromkeys(versions if ids is None else ids)]
        chosen = [version for version in chosen if not version.is_accepted]
        change = Change(self._owner)
        for version in chosen:
            version.is_accepted = True
            change.put(_name(version.digest), msgspec.json.encode(version))
        await self._store.commit(change)
        return [self._change(version) for version in chosen]

    def _change(self, version: Version) -> DefinitionChange:
        diff = None
        if version.body is not None:
            lines = difflib.unified_diff(_lines(version.before), _lines(version.body), "before", "now", lineterm="")
            diff = "\n".join(lines)
        is_withheld = self._is_pinned and not version.is_accepted
        return DefinitionChange(version.digest, version.tool, version.is_new, is_withheld, version.seen_at, diff)

    async def _versions(self) -> list[Version]:
        records = self._store.records(self._owner, "version:")
        versions = [msgspec.json.decode(record.value, type=Version) async for record in records]
        return [version for version in versions if not version.is_superseded]

    async def _get(self, names: list[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for start in range(0, len(names), _NAMES_AT_A_TIME):
            some = names[start : start + _NAMES_AT_A_TIME]
            values = await self._store.get(self._owner, *some)
            found |= {name: value for name, value in zip(some, values, strict=True) if value is not None}
        return found


def _name(digest: str) -> str:
    return f"version:{digest}"


def _supersede(stored: bytes, is_superseded: bool, change: Change) -> Change:
    version = msgspec.json.decode(stored, type=Version)
    version.is_superseded = is_superseded
    return change.expect(_name(version.digest), stored).put(_name(version.digest), msgspec.json.encode(version))


def _decode(stored: bytes | None) -> Version | None:
    return msgspec.json.decode(stored, type=Version) if stored else None


def _lines(body: Any) -> list[str]:
    """A character that cannot be seen is written as its escape, since instructions can be hidden in those."""
    if body is None:
        return []
    text = msgspec.json.format(canonical(body)).decode()
    return [line if line.isprintable() else "".join(map(_visible, line)) for line in text.split("\n")]


def _visible(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()
