"""From a request to a relay, where the gateway has nothing to add, or else to a turn.

Either settles its model and its permissions, and a turn also its session and its mode.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from time import monotonic

import msgspec
from msgspec import structs

from gateway.common.heavy import HEAVY_BYTES, off_loop_if_heavy
from gateway.common.patterns import matches
from gateway.config import AgentSettings
from gateway.core.ask import Ask, Storage
from gateway.core.decoding import check_body, decode
from gateway.core.options import GatewayOptions, Mode, fields_in
from gateway.dialects import DIALECTS, RESPONSES
from gateway.dialects.responses import asking, ids
from gateway.errors import BadRequestError, ForbiddenError, NotFoundError
from gateway.executor import Listing
from gateway.identity import Policy, Principal
from gateway.records.activities import current_request
from gateway.relay.passthrough import Passthrough
from gateway.relay.relay import Relay
from gateway.runs import late_taping, transcripts
from gateway.runs.engine import Engine
from gateway.runs.records import StoredRun
from gateway.runs.responses import Recalled, not_found
from gateway.session import Session
from gateway.session.records import SessionRecord
from gateway.turn import Turn, pinned
from gateway.turn.turn import Position

DEFAULT_PROMPT = "You are a helpful assistant. Use the tools when they help, and answer from their results."


class _Routing(msgspec.Struct):
    model: str | None = None
    gateway: GatewayOptions | None = None


_ROUTING = msgspec.json.Decoder(_Routing)


async def relayed(
    engine: Engine, principal: Principal, ask: Ask, recalled: Recalled, headers: Mapping[str, str], query: str
) -> Relay | None:
    """None where the gateway has something to add to the request, or the upstream does not speak its API."""
    options = ask.options
    if principal.session or options.session_id is not None or ask.needs_translation or options.tools:
        return None
    if ask.model in engine.agents or _mode(engine, principal, ask) != "standard":
        return None
    model = ask.model or engine.upstreams.default_model()
    if model in engine.agents or not engine.upstreams.speaks(model, ask.api):
        return None
    if ask.storage and not await _may_relay(engine, principal, ask.storage, recalled):
        return None
    deadline = monotonic() + engine.config.limits.turn_seconds
    policy = await engine.access.policy(principal, options, ask.user)
    _check_model(policy, model, ask.fields)
    if ask.hosted:
        served, _ = _hosted(engine, policy, ask, may_run_tools=options.mode is None)
        if served:
            return None
    if ask.api == "chat":  # only its body goes up
        return Relay(ask, policy, model, deadline, {}, "", None)
    forwarded = {name: headers[name] for name in DIALECTS[ask.api].client_headers if name in headers}
    return Relay(ask, policy, model, deadline, forwarded, query, next(iter(recalled.upstreams), None))


def as_turn(relay: Relay) -> Turn:
    """For a relay of which something is to be kept."""
    return Turn(
        ask=relay.ask,
        policy=relay.policy,
        mode="standard",
        name=relay.model,
        model=relay.model,
        deadline=relay.deadline,
        is_relayed=True,
    )


async def _may_relay(engine: Engine, principal: Principal, storage: Storage, recalled: Recalled) -> bool:
    """What a provider stores is open to whoever can name it, so we relay only for a caller's own."""
    may_reach_all = matches(principal.key.relay_paths, RESPONSES.path)
    if storage.quoted or None in recalled.upstreams or len(recalled.upstreams) > 1:
        return False
    if storage.conversation is not None:
        return may_reach_all and not await find_conversation(engine, principal, storage.conversation)
    # What a provider runs in the background reports its usage too late for any budget.
    return may_reach_all or not (recalled.has_unknown or storage.background)


async def translated(engine: Engine, principal: Principal, given: Ask, recalled: Recalled) -> Turn:
    """The request in Chat's words, on the tape that it names or needs."""
    storage = given.storage
    if storage is None:
        return await admit(engine, principal, DIALECTS[given.api].translate(given))
    previous = recalled.previous
    if storage.previous and not previous:
        raise not_found(storage.previous, "previous_response_id")
    items = recalled.items_of(given, engine.config.limits)
    if previous and previous.record.is_relayed:
        items = await engine.responses.history_of(previous, engine.config.limits.messages) + items
    elif previous and b'"tool_search"' in bytes(given.fields.get("tools", b"")):
        last = await engine.responses.load(previous.record.id, "response")
        if last and (response := last.parts["response"]):
            items = items + asking.found_earlier(response)
    if missing := asking.missing_reference(items):
        raise NotFoundError(f"There is no item {missing[:200]!r}.", param="input")
    ask = asking.translate(given, items)
    if storage.conversation is not None:
        session = await conversation_of(engine, principal, storage.conversation, "conversation")
        turn = structs.replace(await _admit_in(engine, principal, session, ask), position=Position())
        return on_a_tape(engine, turn) if storage.keep else turn
    if previous and not previous.record.is_relayed:
        return await _admit_after(engine, principal, previous, ask, storage)
    turn = await admit(engine, principal, ask)
    quoted = recalled.quoted
    if quoted and not turn.policy.session and quoted.record.is_on_chain and quoted.record.position:
        # A client that sends its whole transcript each time stays on one chain, which has the hidden steps.
        record = quoted.record
        turn = structs.replace(turn, chain=quoted.session, quoted=record.position, folder=record.folder)
        return structs.replace(turn, is_taped=storage.keep)
    if storage.keep and not turn.session and transcripts.is_resent(given, items):
        turn = structs.replace(turn, is_resent=True)
    return on_a_tape(engine, turn) if storage.keep else turn


def on_a_tape(engine: Engine, turn: Turn) -> Turn:
    """A response that is to be stored needs one. Without a session it begins a chain, under its own id."""
    if turn.session:
        return turn
    chain = engine.sessions.begin(ids.of_response(turn.id), key=turn.policy.principal.key.account)
    return structs.replace(turn, chain=chain)


async def _admit_after(engine: Engine, principal: Principal, previous: StoredRun, ask: Ask, storage: Storage) -> Turn:
    record = previous.record
    assert previous.session
    if record.outcome != "answered":
        problem = f"The response {record.id!r} has not finished with a reply, so nothing can follow it."
        raise BadRequestError(problem, param="previous_response_id", code="invalid_value")
    names_its_session = principal.session is not None or ask.options.session_id is not None
    if not record.is_on_chain:
        turn = await _admit_in(engine, principal, previous.session, ask)
        turn = structs.replace(turn, position=record.position, names_its_session=names_its_session)
        turn = structs.replace(turn, is_taped=storage.keep or names_its_session)
        return on_a_tape(engine, turn) if storage.keep else turn
    if names_its_session:
        raise _in_two_places()
    turn = await admit(engine, principal, ask)
    if record.is_resent:
        previous = await late_taping.taped(engine, previous, turn)
    turn = structs.replace(turn, chain=previous.session, position=previous.record.position)
    return structs.replace(turn, folder=record.folder, is_taped=storage.keep)


async def _admit_in(engine: Engine, principal: Principal, session: Session, ask: Ask) -> Turn:
    if ask.options.session_id not in (None, session.session_id):
        raise _in_two_places()
    ask.options.session_id = session.session_id
    return await admit(engine, principal, ask)


def _in_two_places() -> BadRequestError:
    problem = "The request names a session, and also a conversation or a previous response that is not in it."
    return BadRequestError(problem, param="gateway.session_id", code="invalid_value")


async def find_conversation(engine: Engine, principal: Principal, conversation_id: str) -> Session | None:
    if principal.session:
        return principal.session if principal.session.session_id == conversation_id else None
    try:
        return await engine.sessions.get_session(conversation_id, key=principal.key.account)
    except BadRequestError:
        return None


async def conversation_of(engine: Engine, principal: Principal, conversation_id: str, param: str = "id") -> Session:
    if session := await find_conversation(engine, principal, conversation_id):
        return session
    raise NotFoundError(f"There is no conversation {conversation_id[:200]!r}.", param=param)


async def admit(engine: Engine, principal: Principal, ask: Ask) -> Turn:
    deadline = monotonic() + engine.config.limits.turn_seconds
    check_size(engine, ask)
    policy = await engine.access.policy(principal, ask.options, ask.user)
    record = policy.session.record if policy.session else None
    name = ask.model or (record and record.model) or engine.upstreams.default_model()
    _check_model(policy, name, ask.fields)
    agent = engine.agents.get(name)
    if agent:
        policy.use_agent(name, engine.agents)
    mode = _mode(engine, principal, None if principal.pinned else ask, record, agent)
    if mode == "auto" or ask.options.tools or ask.hosted:
        await engine.executor.discover(policy)
    if principal.pinned:
        _check_pinned(engine, policy, ask, mode)
    model = (agent.model or engine.upstreams.default_model()) if agent else name
    may_run_tools = mode == "auto" or not (principal.pinned or ask.options.mode)
    served, unserved = _hosted(engine, policy, ask, may_run_tools)
    if served and mode == "standard":
        mode = "auto"
        policy.narrow(served)
    elif mode == "auto" and not _names_its_tools(ask, agent, record):
        usual = engine.upstreams.serving(model).settings.default_tools
        if usual is not None:
            policy.narrow([*usual, *served])
    if ask.decisions and mode != "auto":
        problem = "mcp_approval_response needs auto mode. Send the model and the tools of the request that asked."
        raise BadRequestError(problem, param="input", code="invalid_value")
    instructions = () if ask.is_side_task else _instructions(engine, policy, agent, mode)
    loses_reasoning = ask.api != "chat" or (mode == "auto" and engine.upstreams.first_api(model) == "responses")
    return Turn(
        ask=ask,
        policy=policy,
        mode=mode,
        name=name,
        model=model,
        deadline=deadline,
        agent=agent,
        instructions=(*instructions, ask.instructions) if ask.instructions else instructions,
        wants_reasoning_back=loses_reasoning and not policy.session,
        ignored=(*ask.ignored, *unserved),
    )


def _names_its_tools(ask: Ask, agent: AgentSettings | None, record: SessionRecord | None) -> bool:
    lists = (ask.options.tools, agent.tools if agent else None, record.allowed_tools if record else None)
    return any(each is not None for each in lists)


def _hosted(engine: Engine, policy: Policy, ask: Ask, may_run_tools: bool) -> tuple[list[str], list[str]]:
    """The names of our tools that serve the request's hosted ones, and the labels of those that none serves."""
    permitted = engine.executor.permitted(policy) if ask.hosted and may_run_tools else []
    served = []
    unserved = []
    for hosted in ask.hosted:
        if names := [each.name for each in permitted if _serves(each, hosted.tools)]:
            served += names
        elif hosted.is_forced:
            problem = f"tool_choice forces {hosted.label}, and no tool that is permitted here can serve it."
            advice = filter(None, map(engine.executor.registry.how_to_enable, hosted.tools))
            raise BadRequestError(" ".join([problem, *advice]), param="tool_choice", code="invalid_value")
        else:
            unserved.append(hosted.label)
    return served, unserved


def _serves(listing: Listing, patterns: Sequence[str]) -> bool:
    """A request names an MCP server's tools by that server, even where they have no prefix here."""
    if matches(patterns, listing.name):
        return True
    return listing.source.kind == "MCP server" and matches(patterns, f"{listing.source.name}__{listing.name}")


def check_size(engine: Engine, ask: Ask) -> None:
    most = engine.config.limits.messages
    if ask.message_count > most:
        problem = f"The request has {ask.message_count} messages, and the most is {most} (limits.messages)."
        raise BadRequestError(problem, param="messages", code="too_many_messages")


def _mode(
    engine: Engine,
    principal: Principal,
    ask: Ask | None,
    record: SessionRecord | None = None,
    agent: AgentSettings | None = None,
) -> Mode:
    """The request's own, or else the usual one. `ask` is None where it has no say."""
    if ask and ask.options.mode:
        return ask.options.mode
    if agent or (ask and ask.options.tools):
        return "auto"
    return (record and record.mode) or principal.key.mode or engine.config.default_mode


def _check_pinned(engine: Engine, policy: Policy, ask: Ask, mode: Mode) -> None:
    whole = structs.replace(policy, limits=[])  # whatever this request narrows it to
    tools = engine.executor.tools_of(policy)
    pinned.check_request(ask, mode, lambda name: name in tools and whole.allows(name))


def _instructions(engine: Engine, policy: Policy, agent: AgentSettings | None, mode: Mode) -> tuple[str, ...]:
    parts = []
    if agent:
        parts += [DEFAULT_PROMPT if agent.system_prompt is None else agent.system_prompt, agent.system_prompt_extra]
    if mode == "auto":
        parts += engine.executor.instructions(policy)
    return tuple(filter(None, parts))


def _check_model(policy: Policy, name: str, fields: Iterable[str]) -> None:
    if request := current_request.get():  # now, so that a refusal is counted under its model
        request.model = name
    policy.model = name
    key = policy.principal.key
    only = policy.session.record.model if policy.session else None
    if not matches(key.models, name):
        who = "person" if policy.principal.person else "key"
        raise ForbiddenError(f"This {who} is not permitted to use the model {name[:200]!r}.", param="model")
    if only and name != only:
        raise ForbiddenError(f"This session is only permitted to use the model {only!r}.", param="model")
    if only or key.models is not None:
        # Some providers read names in any case, and some take a list of other models to try.
        for given in fields:
            if given.casefold() in ("model", "models", "messages") and given not in ("model", "messages"):
                raise ForbiddenError(f"{given} is not permitted where the model is restricted.", param=given)


def check_path(principal: Principal, path: str) -> None:
    principal.require_key()
    if {".", ".."} & set(path.split("/")) or not path.isprintable() or any(mark in path for mark in "%\\;"):
        raise BadRequestError(f"{path[:200]!r} is not a path of the OpenAI API.")
    if not matches(principal.key.relay_paths, path):
        raise ForbiddenError(f"This key is not permitted to use /{path[:200]}; see its relay_paths.")


async def admit_other_path(engine: Engine, principal: Principal, request: Passthrough) -> tuple[Policy, Passthrough]:
    """Returns the request with its model, and less its `gateway` object."""
    routing = _Routing()
    fields = {}
    if request.body and "multipart/" not in request.headers.get("content-type", "").lower():
        body = request.body
        limits = engine.config.limits
        await off_loop_if_heavy(body, lambda: check_body(body, limits.json_depth, limits.json_values), HEAVY_BYTES)
        routing = decode(body, _ROUTING)
        fields = fields_in(body)
        request = replace(request, body=msgspec.json.encode(fields), model=routing.model)
    policy = await engine.access.policy(principal, (routing.gateway or GatewayOptions()).fill_from(request.headers))
    if routing.model in engine.agents:
        problem = f"{routing.model!r} is an agent, which cannot answer at this path. Name a model of the provider's."
        raise BadRequestError(problem, param="model")
    if request.body:
        _check_model(policy, routing.model or "", fields)
    return policy, request
