"""Stored responses. Each is a run. The messages of a chain are on one tape, and a run only points to its place there.

Of a response that was relayed, the gateway keeps whose it is, and a copy, so that its chain can go on elsewhere.
"""

import hashlib
import secrets
import time
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw, Struct

from gateway.config import Limits
from gateway.core.ask import Ask
from gateway.core.encoding import json_digest
from gateway.dialects.responses import asking, ids, objects
from gateway.dialects.responses.items import Item, listed
from gateway.errors import NotFoundError, TooLargeError
from gateway.identity import Principal
from gateway.jobs.queue import RUN, job_name
from gateway.runs import transcripts
from gateway.runs.records import (
    HOME,
    RUNS,
    PartName,
    StoredRun,
    batch_name,
    find_run,
    own_home,
    part_name,
    run_name,
    runs_in,
)
from gateway.runs.repeats import delete_reply
from gateway.runs.writer import RunWriter
from gateway.session import Session, SessionManager
from gateway.session.layout import HOLDS
from gateway.store import Change

RESPONSE = "response"
"""The record of the owner `item:ID` that names the response of a provider's item. Empty: several had that id."""


class Input(Struct, omit_defaults=True):
    """A request's items, less those that it resends: see `after`, and for items with no ids `transcripts`."""

    items: list[Item]
    after: str | None = None
    """An earlier response of the same home, whose whole input comes before these."""


@dataclass
class Recalled:
    """What the gateway has of the things that a request names."""

    previous: StoredRun | None = None
    quoted: StoredRun | None = None
    """The latest response whose items the request holds, where it resends its transcript."""
    referenced: dict[str, Item] = field(default_factory=dict)
    upstreams: set[str | None] = field(default_factory=set)
    """Where those are stored. None stands for the gateway."""
    has_unknown: bool = False
    """It names something that the gateway has never seen, though a provider may have."""
    _items: list[Item] | None = None

    def items_of(self, ask: Ask, limits: Limits) -> list[Item]:
        """The request's input, with the stored items in place of the references to them."""
        if self._items is None:
            self._items = asking.input_of(ask, self.referenced)
            if self.referenced and self._bytes_referenced_by(self._items) > limits.body_bytes:
                problem = f"The items that input names come to over {limits.body_bytes} bytes (limits.body_bytes)."
                raise TooLargeError(problem, param="input")
        return self._items

    def _bytes_referenced_by(self, items: list[Item]) -> int:
        sizes = {item_id: len(msgspec.json.encode(item)) for item_id, item in self.referenced.items()}
        return sum(sizes.get(str(item.get("id")), 0) for item in items)


class StoredResponses:
    def __init__(self, sessions: SessionManager) -> None:
        self._sessions = sessions
        self._store = sessions.store

    # Reading

    async def load(self, response_id: str, *parts: PartName) -> StoredRun | None:
        run = await find_run(self._sessions, response_id, *parts)
        return run if run and run.record.is_response else None

    async def find(
        self, principal: Principal, response_id: str, *parts: PartName, param: str = "id"
    ) -> StoredRun | None:
        """None only for an id that may be a provider's. Another caller's is as good as gone."""
        run = await self.load(response_id, *parts)
        if run and run.is_for(principal):
            return run
        if run or ids.turn_in(response_id) or principal.proof == "token":
            raise not_found(response_id, param)
        return None

    async def output(self, run: StoredRun) -> list[Item]:
        body = run.parts.get("response") or await self._store.value(run.home, part_name(run.record.id, "response"))
        return _output_in(body)

    async def input_items(self, run: StoredRun) -> list[Item]:
        """Each with an id."""
        turn_id = ids.turn_in(run.record.id) or hashlib.sha256(run.record.id.encode()).hexdigest()[:24]
        return listed(await self.input_as_sent(run), turn_id)

    async def input_as_sent(self, run: StoredRun) -> list[Item]:
        pieces = []
        response_id: str | None = run.record.id
        while response_id:
            stored = await self._store.value(run.home, part_name(response_id, "input"))
            if stored is None:
                break
            piece = msgspec.json.decode(stored, type=Input)
            pieces.append(piece.items)
            response_id = piece.after
        if run.record.transcript:
            repeated = await transcripts.read(self._store, run.record.transcript)
            if repeated is None:
                raise not_found(run.record.id)
            pieces.append(repeated)
        return [item for items in reversed(pieces) for item in items]

    async def recall(self, principal: Principal, ask: Ask) -> Recalled:
        recalled = Recalled()
        storage = ask.storage
        if storage is None:
            return recalled
        if storage.previous:
            recalled.previous = await self.find(principal, storage.previous, param="previous_response_id")
            if recalled.previous:
                recalled.upstreams.add(recalled.previous.record.upstream)
            else:
                recalled.has_unknown = True
        elif storage.quoted and storage.conversation is None:
            quoted = await self.load(storage.quoted)
            if quoted and quoted.is_for(principal):
                recalled.quoted = quoted
        owners = [await self._response_with(item_id) for item_id in dict.fromkeys(storage.references)]
        for response_id in dict.fromkeys(owners):
            await self._recall_items(recalled, principal, response_id, storage.references)
        return recalled

    async def history_of(self, last: StoredRun, most: int) -> list[Item]:
        """The items of a chain that has no tape, since it was relayed."""
        links = [last]
        while links[-1].record.parent and len(links) < most:
            parent = links[-1].record.parent
            link = await self.load(parent, "response")
            if link is None or link.record.key != last.record.key:
                raise not_found(parent, "previous_response_id")
            links.append(link)
        items = []
        for link in reversed(links):
            items += await self.input_as_sent(link)
            items += await self.output(link)
        return items

    async def _recall_items(
        self, recalled: Recalled, principal: Principal, owner: str | None, wanted: list[str]
    ) -> None:
        run = await self.load(owner, "response") if owner else None
        if run is None and owner != "":
            recalled.has_unknown = True
        elif run and run.is_for(principal):
            items = await self.output(run)
            if any(map(ids.is_of_input, wanted)):
                items += await self.input_items(run)
            recalled.referenced |= {item["id"]: item for item in items if "id" in item}
            recalled.upstreams.add(run.record.upstream)
        else:
            recalled.upstreams.add(None)  # so it is not relayed, and the translation misses the item

    async def _response_with(self, item_id: str) -> str | None:
        if turn_id := ids.turn_in(item_id):
            return ids.of_response(turn_id)
        stored = await self._store.value(item_home(item_id), RESPONSE)
        return None if stored is None else stored.decode()

    # Storing

    def keep_input(
        self, writer: RunWriter, ask: Ask, items: list[Item], quoted: StoredRun | None, *, is_whole: bool
    ) -> None:
        """A whole transcript that a later input may name by its ids stays as long as its chain's messages do."""
        run = writer.run
        if not quoted and transcripts.is_resent(ask, items):
            writer.repeated = transcripts.Repeated(items, None if run.is_on_chain else writer.session)
            writer.keep("input", msgspec.json.encode(Input(items[writer.repeated.count :])))
            return
        stored = Input(items)
        if quoted and quoted.home == writer.home and quoted.record.input_digest:
            shared = quoted.record.input_items
            if json_digest(items[:shared]) == quoted.record.input_digest:
                stored = Input(items[shared:], after=quoted.record.id)
        if is_whole:
            run.input_items = len(items)
            run.input_digest = json_digest(items)
        writer.keep("input", msgspec.json.encode(stored), expires=not is_whole)

    def start_lifetime(self, writer: RunWriter) -> None:
        """A response lasts for its session's `ttl`. Call this before keeping its parts."""
        assert writer.session
        ttl = writer.session.record.ttl
        writer.run.expires_at = time.time() + ttl if ttl else None

    async def adopt(self, writer: RunWriter, provider_id: str, ask: Ask, items: list[Item]) -> None:
        """Make the run that of a relayed response, under the provider's id if that is free.

        If the provider has used it before, it can no longer tell the two apart, so only our copies of both count.
        """
        run = writer.run
        quoted = None if run.parent else await self._latest_relayed_in(items, run.caller)
        if quoted and quoted.session:
            writer.session = quoted.session
        else:
            writer.session = self._sessions.begin(run.id, key=run.key, is_listed=False)
        run.is_relayed = True
        run.is_on_chain = True
        self.start_lifetime(writer)
        taking = Change(own_home(provider_id)).expect(HOME, None)
        if await self._store.commit(taking.put(HOME, writer.home.encode(), expires=run.expires_at)):
            run.id = provider_id
        else:
            run.id = f"resp_{secrets.token_hex(24)}"
            run.upstream = None
            await self._disown(provider_id)
        self.keep_input(writer, ask, items, quoted, is_whole=not run.parent)

    async def _latest_relayed_in(self, items: list[Item], caller: str) -> StoredRun | None:
        """The caller's own relayed response that gave the last of the items with an id."""
        item_ids = [str(item["id"]) for item in items if item.get("id")]
        if not item_ids:
            return None
        response_id = await self._response_with(item_ids[-1])
        if not response_id:
            return None
        run = await self.load(response_id)
        if run and run.record.is_relayed and run.record.caller == caller:
            return run
        return None

    async def index_items(self, writer: RunWriter, body: bytes) -> None:
        """A provider's ids tell nothing of their response."""
        run = writer.run
        homes = dict.fromkeys(item_home(str(item["id"])) for item in _output_in(body) if "id" in item)
        changes = [Change(home).expect(RESPONSE, None) for home in homes]
        for change in changes:
            change.put(RESPONSE, run.id.encode(), expires=run.expires_at)
        if not changes or await self._store.commit(*changes):
            return
        for change in changes:
            is_taken = not await self._store.commit(change)
            if is_taken and await self._store.value(change.owner, RESPONSE) != run.id.encode():
                await self._store.commit(Change(change.owner).put(RESPONSE, b"", expires=run.expires_at))

    async def _disown(self, response_id: str) -> None:
        while True:
            run = await self.load(response_id)
            if run is None or not run.record.upstream:
                return
            run.record.upstream = None
            change = Change(run.home).expect(run_name(response_id), run.encoded)
            change.put(run_name(response_id), msgspec.json.encode(run.record), expires=run.record.expires_at)
            await self._store.commit(change)

    # Deleting

    async def delete(self, run: StoredRun) -> None:
        """A chain goes with the last response on it."""
        record = run.record
        await delete_reply(self._store, record)
        if record.transcript:
            await transcripts.release(self._store, record.transcript)
        parts: list[PartName] = ["task", "response", "steps"]
        if record.input_digest is None:
            parts.append("input")
        change = Change(run.home).delete(run_name(record.id), job_name(RUN, record.id))
        change.delete(*(part_name(record.id, part) for part in parts))
        change.delete(*(batch_name(record.id, number) for number in range(record.batches)))
        await self._store.commit(change, Change(own_home(record.id)).delete(HOME))
        if record.is_on_chain:
            await self._delete_if_unused(run.home)

    async def delete_outside(self, session: Session) -> None:
        """What the responses of a session that is to be deleted have under other owners."""
        for run in await runs_in(self._store, session.home):
            if run.claim and run.claim[0] != session.home:
                await delete_reply(self._store, run)
            if run.transcript and run.transcript.home != session.home:
                await transcripts.release(self._store, run.transcript)

    async def let_go(self, session: Session, run_id: str, is_chain: bool) -> None:
        """For a run that held a tape, and has stored no response on it."""
        await self._store.commit(Change(session.home).delete(HOLDS + run_id))
        if is_chain:
            await self._delete_if_unused(session.home)

    async def _delete_if_unused(self, home: str) -> None:
        """A run that joins the chain meanwhile changes its session, and so makes this look again."""
        while True:
            session, _ = await self._sessions.at_home(home)
            if session is None or await self._store.scan(home, RUNS, limit=1):
                return
            if await self._store.scan(home, HOLDS, limit=1) or await self._sessions.remove(session.record):
                return


def not_found(response_id: str, param: str = "id") -> NotFoundError:
    code = "previous_response_not_found" if param == "previous_response_id" else None
    problem = f"There is no response {response_id[:200]!r}. It may have expired, or not have been stored."
    return NotFoundError(problem, param=param, code=code)


def item_home(item_id: str) -> str:
    return f"item:{item_id[:200]}"


def _output_in(body: bytes | None) -> list[Item]:
    if not body:
        return []
    gist = objects.gist_of(Raw(body))
    if gist is None:
        return []
    return gist.output or []
