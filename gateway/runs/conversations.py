"""A session as a conversation of the Responses API: its metadata, and its messages as items."""

import hashlib
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from gateway.common.lazy import lazy
from gateway.core.messages import SYSTEM_ROLES, Message, check_messages, one_system_message
from gateway.dialects.responses import ids
from gateway.dialects.responses.items import PLACED_ITEMS, Item, items_of, listed, read_items
from gateway.errors import BadRequestError, NotFoundError
from gateway.identity import Policy, Principal
from gateway.runs.engine import Engine
from gateway.runs.history import add_messages
from gateway.runs.records import part_name
from gateway.session import Entry, Session
from gateway.session.draft import Draft
from gateway.session.records import SessionRecord
from gateway.session.tape import Tape
from gateway.store import Change

METADATA = "metadata"
METADATA_AUTHOR = "metadata:by"
"""The digest of the named user who set it last. It is theirs to export and to erase."""
_DELETED = "deleted:"
"""With the name of an entry that has been deleted, the record that holds its place."""
_TAKEN_ALONG = "taken:"
"""With the id of an item that went with another, until its client deletes it too."""


class _Made(msgspec.Struct):
    files: list[dict[str, Any]] = []
    sources: list[dict[str, Any]] = []


class _Response(msgspec.Struct):
    output: list[Item] = []
    gateway: _Made | None = None


class _Located(NamedTuple):
    entry: Entry
    items: list[Item]
    """All of the entry's."""
    position: int
    """Among those."""


@dataclass
class ConversationView:
    engine: Engine
    principal: Principal
    session: Session
    shows_system: bool = True
    """False for a pinned token, which may read only the visible conversation."""

    @lazy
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
        """Up to `count` in that order, from past the one named. That may have been deleted since."""
        tape = await self.session.tape()
        entries = self._listed_entries(tape)
        found: list[Item] = []
        if after is not None:
            place, before, behind = await self._around(tape, after)
            if newest_first:
                found = before[::-1]
                entries = [entry for entry in entries if _place_of(entry) < place]
            else:
                found = behind
                entries = [entry for entry in entries if _place_of(entry) > place]
        for entry in reversed(entries) if newest_first else entries:
            if len(found) >= count:
                break
            items = await self._items_of(entry)
            found += reversed(items) if newest_first else items
        return found[:count]

    async def _around(self, tape: Tape, item_id: str) -> tuple[int, list[Item], list[Item]]:
        """The place of an item's entry, and that entry's items before and behind it."""
        located = await self._locate(tape, item_id)
        if located:
            entry, items, position = located
            return _place_of(entry), items[:position], items[position + 1 :]
        name = ids.turn_in(item_id)
        place = await self.engine.store.value(self.session.home, _DELETED + name) if name else None
        if place is None:
            raise _not_found(item_id, "after")
        return int(place), [], []

    async def item(self, item_id: str) -> Item:
        located = await self._locate(await self.session.tape(), item_id)
        if located is None:
            raise _not_found(item_id, "item_id")
        return located.items[located.position]

    async def add(self, items: list[Item]) -> list[Item]:
        transcript = read_items(items, "items")
        for name in transcript.ignored:  # this reply has no `gateway.ignored` in which to tell of it
            if name.removeprefix("items.") not in PLACED_ITEMS:
                raise BadRequestError(f"The gateway cannot read {name}.", param="items", code="invalid_value")
        messages = check_messages(transcript.messages)
        async with self.session.exclusive(self.engine.config.limits.turn_seconds) as tape:
            draft = Draft(tape, tape.head)
            first_new = _take_instructions(draft, messages)
            earlier = {index - first_new: steps for index, steps in transcript.earlier.items()}
            await add_messages(draft, messages[first_new:], earlier, {}, self._policy, self.engine.sessions)
            added = [entry for entry in draft.unsaved if entry.seen]
            await self.session.save(draft)
        return [item for entry in added for item in await self._items_of(entry)]

    async def delete(self, item_id: str) -> None:
        """A tape only grows, so an entry is added that takes the item out of the conversation.

        An item of a reply takes the whole reply with it, and the results of that reply's calls.
        """
        async with self.session.exclusive(self.engine.config.limits.turn_seconds):
            tape = await self.session.tape()
            located = await self._locate(tape, item_id)
            if located is None:
                await self._delete_taken_along(item_id)
            elif located.entry is tape.system:
                await self._keep_places([located.entry], item_id)
                draft = Draft(tape, tape.head)
                draft.set_system(None)
                await self.session.save(draft)
            else:
                removed = _with_its_steps(located.entry, tape.branch)
                await self._keep_places(removed, item_id)
                await self.session.add_beside(Entry(kind="removal", removed=[entry.id for entry in removed]))

    async def _keep_places(self, entries: list[Entry], item_id: str) -> None:
        """For a client that deletes items as it pages through them."""
        change = self.session.change()
        for entry in entries:
            if entry.seen:
                for name in _names_of(entry):
                    change.put(_DELETED + name, b"%d" % _place_of(entry))
                for item in await self._items_of(entry):
                    if item["id"] != item_id:
                        change.put(_TAKEN_ALONG + item["id"], b"")
        await self.engine.store.commit(change)

    async def _delete_taken_along(self, item_id: str) -> None:
        """Its client may have it on a page that it read before, and could not know that it has gone."""
        name = _TAKEN_ALONG + item_id
        if not ids.turn_in(item_id) or await self.engine.store.value(self.session.home, name) is None:
            raise _not_found(item_id, "item_id")
        await self.engine.store.commit(self.session.change().delete(name))

    async def _locate(self, tape: Tape, item_id: str) -> _Located | None:
        """An item's id holds the name of its entry, so only that one is read."""
        name = ids.turn_in(item_id)
        for entry in reversed(self._listed_entries(tape)):
            if name in _names_of(entry):
                items = await self._items_of(entry)
                for position, item in enumerate(items):
                    if item["id"] == item_id:
                        return _Located(entry, items, position)
        return None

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
                file["url"] = links.url(self._policy, file["path"]) if links else None
            output[-1]["gateway"] = msgspec.to_builtins(made)
        return output

    def _listed_entries(self, tape: Tape) -> list[Entry]:
        if self.shows_system and tape.system and tape.system.message:
            return [tape.system, *tape.seen]
        return tape.seen


def _name_of(entry: Entry) -> str:
    return hashlib.sha256(f"{entry.created_at.timestamp()}:{entry.gist}".encode()).hexdigest()[:24]


def _names_of(entry: Entry) -> list[str]:
    """One of them is in the id of each of its items."""
    if entry.turn:
        return [entry.turn, _name_of(entry)]
    return [_name_of(entry)]


def _place_of(entry: Entry) -> int:
    """Items are listed in this order. The system message is first, whenever it was set."""
    return 0 if entry.kind == "system" else entry.id


def _take_instructions(draft: Draft, messages: list[Message]) -> int:
    """Those that open a conversation join its system message. Returns how many there are."""
    if draft.entries:
        return 0
    opening = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    if opening:
        held = draft.system.message if draft.system else None
        draft.set_system(one_system_message([held, *opening]))
    return len(opening)


def _not_found(item_id: str, param: str) -> NotFoundError:
    return NotFoundError(f"There is no item {item_id[:200]!r} in this conversation.", param=param)


def _with_its_steps(entry: Entry, branch: list[Entry]) -> list[Entry]:
    """The entry, and for a reply its hidden steps and its calls' results."""
    start = next(index for index, each in enumerate(branch) if each is entry)
    end = start
    if (entry.seen or {})["role"] == "assistant":
        while start and not branch[start - 1].seen:
            start -= 1
        while end + 1 < len(branch) and branch[end + 1].role == "tool":
            end += 1
    return branch[start : end + 1]
