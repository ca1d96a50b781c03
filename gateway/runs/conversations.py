"""A session as a conversation of the Responses API: its metadata, and its messages as items."""

import hashlib
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.access import Caller, Grant
from gateway.core.messages import SYSTEM_ROLES, check_messages, one_system_message
from gateway.dialects.responses import ids
from gateway.dialects.responses.items import Item, items_of, listed, read_items
from gateway.errors import NotFoundError
from gateway.runs.engine import Engine
from gateway.runs.responses import StoredResponse
from gateway.session import Entry, Session
from gateway.session.draft import Draft
from gateway.session.records import FOR_EVER
from gateway.session.tape import Tape

_NOTHING_LEFT = {"role": "user", "content": "(A message was deleted.)"}


class _Made(msgspec.Struct):
    files: list[dict[str, Any]] = []
    sources: list[dict[str, Any]] = []


class _Response(msgspec.Struct):
    gateway: _Made | None = None


@dataclass
class ConversationView:
    engine: Engine
    caller: Caller
    session: Session
    shows_system: bool = True
    """False for a pinned token, which may read only the visible conversation."""

    async def describe(self) -> dict[str, Any]:
        record, note = self.session.record, await self.engine.store.get_note(self._metadata)
        head = {"id": record.session_id, "object": "conversation", "created_at": int(record.created_at.timestamp())}
        if record.response_id:  # a token that may not read its session can still find the answer in progress
            head["gateway"] = {"response_id": record.response_id}
        return head | {"metadata": msgspec.json.decode(note) if note else {}}

    async def set_metadata(self, metadata: dict[str, str]) -> None:
        note = msgspec.json.encode(metadata)
        await self.engine.store.put_note(self._metadata, note, FOR_EVER, group=self.session.record.uid)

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
        messages = check_messages(read_items(items, "items").messages)
        async with self.session.exclusive(self.engine.config.limits.turn_seconds) as tape:
            draft = Draft(tape, tape.head)
            for message in messages:
                if message["role"] in SYSTEM_ROLES:
                    draft.set_system(one_system_message([draft.system.message if draft.system else None, message]))
                else:
                    draft.accept(message)
            added = [entry for entry in draft.unsaved if entry.seen]
            await self.session.save(draft)
        return [item for entry in added for item in await self._items_of(entry)]

    async def delete(self, item_id: str) -> None:
        """A tape only grows, so the conversation goes on from before the item, on a new branch.

        An item of a reply takes the whole reply with it, and the results of that reply's calls.
        """
        async with self.session.exclusive(self.engine.config.limits.turn_seconds):
            tape = await self.session.tape()
            entry, _ = await self._find(tape, item_id)
            if entry is tape.system:
                draft = Draft(tape, tape.head)
                draft.set_system(None)
            else:
                draft = await self._without(tape, entry)
            await self.session.save(draft)

    async def _without(self, tape: Tape, entry: Entry) -> Draft:
        branch = tape.branch
        start = end = next(index for index, each in enumerate(branch) if each is entry)
        if (entry.seen or {})["role"] == "assistant":
            while start and not branch[start - 1].seen:
                start -= 1
            while end + 1 < len(branch) and branch[end + 1].role == "tool":
                end += 1
        kept = branch[end + 1 :]
        if not kept and start:  # a branch needs an entry of its own, so the last one that stays is copied
            start -= 1
            kept = [branch[start]]
        draft = Draft(tape, branch[start - 1] if start else None)
        for each in kept:
            draft.add(msgspec.structs.replace(await self.session.reader.whole(each), request=None))
        if not kept:
            draft.add(Entry(kind="message", message=_NOTHING_LEFT, hidden=True))
        return draft

    async def _find(self, tape: Tape, item_id: str) -> tuple[Entry, Item]:
        for entry in reversed(self._listed_entries(tape)):
            for item in await self._items_of(entry):
                if item["id"] == item_id:
                    return entry, item
        raise NotFoundError(f"There is no item {item_id[:200]!r} in this conversation.", param="item_id")

    async def _items_of(self, entry: Entry) -> list[Item]:
        """A reply has the items of its response, while that is stored. Other ids outlast a move to a new branch."""
        if entry.turn and (stored := await self.engine.responses.load(ids.of_response(entry.turn))) and stored.output:
            return self._with_links(stored)
        whole = await self.session.reader.whole(entry)
        name = hashlib.sha256(f"{entry.created_at.timestamp()}:{entry.gist}".encode()).hexdigest()[:24]
        return listed(items_of(whole.seen or {}), name)

    def _with_links(self, stored: StoredResponse) -> list[Item]:
        """The last item gets the response's files and sources, so that a page can draw the conversation again."""
        output, links = stored.output, self.engine.executor.attachments.links
        made = msgspec.json.decode(stored.body, type=_Response).gateway
        if made and (made.files or made.sources):
            grant = Grant(self.caller, self.session, keyring=self.engine.access.keyring)
            for file in made.files:  # the stored link may have expired
                file["url"] = links and links.url(grant, file["path"])
            output[-1]["gateway"] = msgspec.to_builtins(made)
        return output

    @property
    def _metadata(self) -> str:
        return f"metadata:1:{self.session.record.uid}"

    def _listed_entries(self, tape: Tape) -> list[Entry]:
        return [tape.system, *tape.seen] if self.shows_system and tape.system and tape.system.message else tape.seen
