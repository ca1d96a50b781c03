"""A session as a conversation of the Responses API: its metadata, and its messages as items."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from gateway.core.messages import SYSTEM_ROLES, check_messages, one_system_message
from gateway.dialects.responses import ids
from gateway.dialects.responses.items import PLACED_ITEMS, Item, items_of, listed, read_items
from gateway.errors import BadRequestError, NotFoundError
from gateway.identity import Policy, Principal
from gateway.runs.engine import Engine
from gateway.runs.history import steps_behind
from gateway.runs.records import part_name
from gateway.session import Entry, Session
from gateway.session.draft import Draft
from gateway.session.records import SessionRecord
from gateway.session.tape import Tape
from gateway.store import Change

METADATA = "metadata"
METADATA_AUTHOR = "metadata:by"
"""The digest of the named user who set it last. It is theirs to export and to erase."""


class _Made(msgspec.Struct):
    files: list[dict[str, Any]] = []
    sources: list[dict[str, Any]] = []


class _Response(msgspec.Struct):
    output: list[Item] = []
    gateway: _Made | None = None


@dataclass
class ConversationView:
    engine: Engine
    principal: Principal
    session: Session
    shows_system: bool = True
    """False for a pinned token, which may read only the visible conversation."""

    @cached_property
    def _policy(self) -> Policy:
        return Policy(self.principal, self.session, keyring=self.engine.access.keyring)

    async def describe(self) -> dict[str, Any]:
        record = self.session.record
        note = await self.engine.store.value(self.session.home, METADATA)
        head = {"id": record.session_id, "object": "conversation", "created_at": int(record.created_at.timestamp())}
        if record.response_id:  # a token that may not read its session can still find the answer in progress
            head["gateway"] = {"response_id": record.response_id}
        return head | {"metadata": msgspec.json.decode(note) if note else {}}

    async def set_metadata(self, metadata: dict[str, str]) -> None:
        author = self.session.writer

        def fill(change: Change, _: SessionRecord) -> None:
            change.even_when_full = False
            change.put(METADATA, msgspec.json.encode(metadata))
            change.put(METADATA_AUTHOR, author.digest.encode() if author else b"")

        await self.session.touch(fill=fill)

    async def items(self, *, newest_first: bool, after: str | None, count: int) -> list[Item]:
        """In that order, from the first up to `count` past the one named."""
        tape, found = await self.session.tape(), list[Item]()
        needed = count if after is None else None
        for entry in reversed(self._listed_entries(tape)) if newest_first else self._listed_entries(tape):
            items = await self._items_of(entry)
            found += reversed(items) if newest_first else items
            if needed is None and any(item["id"] == after for item in items):
                needed = len(found) + count
            if needed is not None and len(found) >= needed:
                break
        return found

    async def item(self, item_id: str) -> Item:
        return (await self._find(await self.session.tape(), item_id))[1]

    async def add(self, items: list[Item]) -> list[Item]:
        transcript = read_items(items, "items")
        for name in transcript.ignored:  # this reply has no `gateway.ignored` in which to tell of it
            if name.removeprefix("items.") not in PLACED_ITEMS:
                raise BadRequestError(f"The gateway cannot read {name}.", param="items", code="invalid_value")
        messages = check_messages(transcript.messages)
        async with self.session.exclusive(self.engine.config.limits.turn_seconds) as tape:
            draft = Draft(tape, tape.head)
            for index, message in enumerate(messages):
                earlier = transcript.earlier.get(index)
                if message["role"] in SYSTEM_ROLES and not draft.entries:
                    draft.set_system(one_system_message([draft.system.message if draft.system else None, message]))
                elif earlier and (steps := await steps_behind(message, earlier, self._policy, self.engine.sessions)):
                    for entry in steps:
                        draft.add(entry)
                else:
                    draft.accept(message)
            added = [entry for entry in draft.unsaved if entry.seen]
            await self.session.save(draft)
        return [item for entry in added for item in await self._items_of(entry)]

    async def delete(self, item_id: str) -> None:
        """A tape only grows, so an entry is added that takes the item out of the conversation.

        An item of a reply takes the whole reply with it, and the results of that reply's calls.
        """
        async with self.session.exclusive(self.engine.config.limits.turn_seconds):
            tape = await self.session.tape()
            entry, _ = await self._find(tape, item_id)
            if entry is tape.system:
                draft = Draft(tape, tape.head)
                draft.set_system(None)
                await self.session.save(draft)
            else:
                await self.session.add_beside(Entry(kind="removal", removed=_ids_with(entry, tape.branch)))

    async def _find(self, tape: Tape, item_id: str) -> tuple[Entry, Item]:
        """An item's id holds the name of its entry, so only that one is read."""
        name = ids.turn_in(item_id)
        for entry in reversed(self._listed_entries(tape)):
            if name and name in (entry.turn, _name_of(entry)):
                for item in await self._items_of(entry):
                    if item["id"] == item_id:
                        return entry, item
        raise NotFoundError(f"There is no item {item_id[:200]!r} in this conversation.", param="item_id")

    async def _items_of(self, entry: Entry) -> list[Item]:
        """A reply has the items of its response, while that is stored."""
        if entry.turn:
            body = await self.engine.store.value(self.session.home, part_name(ids.of_response(entry.turn), "response"))
            response = msgspec.json.decode(body or b"{}", type=_Response)
            if response.output:
                return self._with_links(response)
        whole = await self.session.reader.whole(entry)
        return listed(items_of(whole.seen or {}), _name_of(entry))

    def _with_links(self, response: _Response) -> list[Item]:
        """The last item gets the response's files and sources, so that a page can draw the conversation again."""
        output = response.output
        made = response.gateway
        links = self.engine.executor.attachments.links
        if made and (made.files or made.sources):
            for file in made.files:  # the stored link may have expired
                file["url"] = links and links.url(self._policy, file["path"])
            output[-1]["gateway"] = msgspec.to_builtins(made)
        return output

    def _listed_entries(self, tape: Tape) -> list[Entry]:
        return [tape.system, *tape.seen] if self.shows_system and tape.system and tape.system.message else tape.seen


def _name_of(entry: Entry) -> str:
    return hashlib.sha256(f"{entry.created_at.timestamp()}:{entry.gist}".encode()).hexdigest()[:24]


def _ids_with(entry: Entry, branch: list[Entry]) -> list[int]:
    """The entry's own, and for a reply those of its hidden steps and of its calls' results."""
    start = end = next(index for index, each in enumerate(branch) if each is entry)
    if (entry.seen or {})["role"] == "assistant":
        while start and not branch[start - 1].seen:
            start -= 1
        while end + 1 < len(branch) and branch[end + 1].role == "tool":
            end += 1
    return [each.id for each in branch[start : end + 1]]
