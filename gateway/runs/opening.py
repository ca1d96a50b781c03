"""From a request in any API to the turn that answers it: relayed where that can be done, and else translated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from gateway.access import Caller
from gateway.common.patterns import matches
from gateway.core.ask import Ask, Storage
from gateway.dialects import Dialect
from gateway.dialects.responses import asking, ids
from gateway.dialects.responses.items import Item
from gateway.errors import BadRequestError, NotFoundError
from gateway.runs.admission import admit, check_size
from gateway.runs.engine import Engine
from gateway.runs.responses import Recalled, StoredResponse, not_found
from gateway.session import Session
from gateway.turn.turn import Place, Relaying, Turn


@dataclass
class Opening:
    engine: Engine
    caller: Caller
    dialect: Dialect
    ask: Ask
    recalled: Recalled = field(default_factory=Recalled)

    async def recall(self) -> None:
        check_size(self.engine, self.ask)
        if self.ask.storage:
            self.recalled = await self.engine.responses.recall(self.caller, self.ask.storage)

    @property
    def given_items(self) -> list[Item]:
        return asking.input_of(self.ask, self.recalled.items)

    async def relayed(self, headers: Mapping[str, str], query: str) -> Turn | None:
        """None where the gateway has something to add to the request, or the upstream does not speak its API."""
        ask, key = self.ask, self.caller.key
        may_reach_all = matches(key.relay_paths, self.dialect.path)
        if not any(ask.api in each.apis for each in self.engine.upstreams):
            return None
        if self._is_the_gateways() or (ask.storage and not await self._may_relay(ask.storage, may_reach_all)):
            return None
        turn = await admit(self.engine, self.caller, ask)
        if turn.mode != "standard" or ask.api not in self.engine.upstreams.serving(turn.model).apis:
            return None
        forwarded = {name: headers[name] for name in self.dialect.client_headers if name in headers}
        stored_at = next(iter(self.recalled.upstreams), None)
        return msgspec.structs.replace(turn, relaying=Relaying(forwarded, query, stored_at))

    async def translated(self) -> Turn:
        """A stored response that has no session is yet to be given a tape."""
        if not self.ask.storage:
            return await admit(self.engine, self.caller, self.dialect.translate(self.ask))
        storage, previous = self.ask.storage, self.recalled.previous
        if storage.previous and not previous:
            raise not_found(storage.previous, "previous_response_id")
        items = self.given_items
        if previous and not previous.session_uid:
            items = await self.engine.responses.history_of(previous, self.engine.config.limits.messages) + items
        if missing := asking.missing_reference(items):
            raise NotFoundError(f"There is no item {missing[:200]!r}.", param="input")
        ask = asking.translate(self.ask, items)
        if storage.conversation is not None:
            session = await conversation_of(self.engine, self.caller, storage.conversation, "conversation")
            return await self._admit_in(session, ask, Place())
        if previous and previous.session_uid:
            return await self._admit_after(previous, ask)
        turn = await admit(self.engine, self.caller, ask)
        return await self._on_quoted_tape(turn, storage) if storage.keep and not turn.grant.session else turn

    def _is_the_gateways(self) -> bool:
        ask, options = self.ask, self.ask.options
        has_session = self.caller.token_of or options.session_id is not None
        return bool(has_session or ask.needs_translation or options.tools or ask.model in self.engine.agents)

    async def _may_relay(self, storage: Storage, may_reach_all: bool) -> bool:
        """What a provider stores is open to whoever can name it, so we relay only for a caller's own."""
        if storage.quoted or None in self.recalled.upstreams or len(self.recalled.upstreams) > 1:
            return False
        if storage.conversation is not None:
            return may_reach_all and not await find_conversation(self.engine, self.caller, storage.conversation)
        # What a provider runs in the background reports its usage too late for any budget.
        return may_reach_all or not (self.recalled.has_unknown or storage.background)

    async def _admit_after(self, previous: StoredResponse, ask: Ask) -> Turn:
        session = await self.engine.responses.session_of(previous)
        if session is None:
            raise not_found(previous.id, "previous_response_id")
        if previous.place is None:
            problem = f"The response {previous.id!r} has not finished with a reply, so nothing can follow it."
            raise BadRequestError(problem, param="previous_response_id", code="invalid_value")
        if not previous.has_own_tape:
            return await self._admit_in(session, ask, previous.place)
        if ask.options.session_id is not None:
            raise _in_two_places()
        turn = await admit(self.engine, self.caller, ask)
        return msgspec.structs.replace(turn, own_tape=session, place=previous.place)

    async def _admit_in(self, session: Session, ask: Ask, place: Place) -> Turn:
        if ask.options.session_id not in (None, session.session_id):
            raise _in_two_places()
        ask.options.session_id = session.session_id
        return msgspec.structs.replace(await admit(self.engine, self.caller, ask), place=place)

    async def _on_quoted_tape(self, turn: Turn, storage: Storage) -> Turn:
        """A client that sends its whole transcript each time stays on one tape, which has the hidden steps."""
        quoted = await self.engine.responses.load(storage.quoted) if storage.quoted and not storage.previous else None
        if quoted and quoted.has_own_tape and quoted.is_for(self.caller):
            return msgspec.structs.replace(turn, own_tape=await self.engine.responses.session_of(quoted))
        return turn


async def with_tape(engine: Engine, turn: Turn) -> Turn:
    """A response that is to be stored needs one. It is a session, under the response's id."""
    if turn.session or turn.relaying or not (turn.ask.storage and turn.ask.storage.keep):
        return turn
    session = await engine.sessions.create_session(ids.of_response(turn.id), key=turn.grant.caller.key.name)
    return msgspec.structs.replace(turn, own_tape=session)


async def find_conversation(engine: Engine, caller: Caller, conversation_id: str) -> Session | None:
    if caller.token_of:
        return caller.token_of if caller.token_of.session_id == conversation_id else None
    try:
        return await engine.sessions.get_session(conversation_id, key=caller.key.name)
    except BadRequestError:
        return None


async def conversation_of(engine: Engine, caller: Caller, conversation_id: str, param: str = "id") -> Session:
    if session := await find_conversation(engine, caller, conversation_id):
        return session
    raise NotFoundError(f"There is no conversation {conversation_id[:200]!r}.", param=param)


def _in_two_places() -> BadRequestError:
    problem = "The request names a session, and also a conversation or a previous response that is not in it."
    return BadRequestError(problem, param="gateway.session_id", code="invalid_value")
