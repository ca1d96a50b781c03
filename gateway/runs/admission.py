"""From a request to a turn: its session, its model, its mode and its permissions."""

from collections.abc import Iterable
from dataclasses import replace
from time import monotonic

import msgspec

from gateway.access import Caller, Grant
from gateway.common.heavy import HEAVY_BYTES, off_loop_if_heavy
from gateway.common.patterns import matches
from gateway.config import AgentSettings
from gateway.core.ask import Ask
from gateway.core.decoding import check_body, decode
from gateway.core.options import GatewayOptions, Mode, fields_in
from gateway.errors import BadRequestError, ForbiddenError
from gateway.relay.passthrough import Passthrough
from gateway.runs.engine import Engine
from gateway.session.records import SessionRecord
from gateway.telemetry.activities import current_request
from gateway.turn import Turn, pinned

DEFAULT_PROMPT = "You are a helpful assistant. Use the tools when they help, and answer from their results."


class _Routing(msgspec.Struct):
    model: str | None = None
    gateway: GatewayOptions | None = None


_ROUTING = msgspec.json.Decoder(_Routing)


async def admit(engine: Engine, caller: Caller, ask: Ask) -> Turn:
    deadline = monotonic() + engine.config.limits.turn_seconds
    check_size(engine, ask)
    grant = await engine.access.grant(caller, ask.options, ask.user)
    record = grant.session.record if grant.session else None
    name = ask.model or (record and record.model) or engine.upstreams.default_model()
    _check_model(grant, name, ask.fields)
    agent = engine.agents.get(name)
    mode = _mode(engine, grant, ask, agent)
    model = (agent.model or engine.upstreams.default_model()) if agent else name
    if agent:
        grant = grant.within(agent.collections)
    if agent and agent.tools is not None:
        grant = grant.narrowed(agent.tools)
    may_run_tools = mode == "auto" or not (caller.pinned or ask.options.mode)
    served, unserved = _hosted(engine, grant, ask, may_run_tools)
    if served and mode == "standard":
        mode, grant = "auto", grant.narrowed(served)
    elif mode == "auto" and not _names_its_tools(ask, agent, record):
        usual = engine.upstreams.serving(model).settings.default_tools
        grant = grant.narrowed(None if usual is None else [*usual, *served])
    instructions = () if ask.is_side_task else await _instructions(engine, grant, agent, mode)
    loses_reasoning = ask.api != "chat" or (mode == "auto" and engine.upstreams.first_api(model) == "responses")
    return Turn(
        ask=ask,
        grant=grant,
        mode=mode,
        name=name,
        model=model,
        deadline=deadline,
        agent=agent,
        instructions=(*instructions, ask.instructions) if ask.instructions else instructions,
        wants_reasoning_back=loses_reasoning and not grant.session,
        ignored=(*ask.ignored, *unserved),
    )


def _names_its_tools(ask: Ask, agent: AgentSettings | None, record: SessionRecord | None) -> bool:
    lists = (ask.options.tools, agent.tools if agent else None, record.allowed_tools if record else None)
    return any(each is not None for each in lists)


def _hosted(engine: Engine, grant: Grant, ask: Ask, may_run_tools: bool) -> tuple[list[str], list[str]]:
    """The names of our tools that serve the request's hosted ones, and the labels of those that none serves."""
    permitted = [each.name for each in engine.executor.permitted(grant)] if ask.hosted and may_run_tools else []
    served, unserved = [], []
    for hosted in ask.hosted:
        if names := [name for name in permitted if matches(hosted.tools, name)]:
            served += names
        elif hosted.is_forced:
            problem = f"tool_choice forces {hosted.label}, and no tool that is permitted here can serve it."
            advice = filter(None, map(engine.executor.registry.how_to_enable, hosted.tools))
            raise BadRequestError(" ".join([problem, *advice]), param="tool_choice", code="invalid_value")
        else:
            unserved.append(hosted.label)
    return served, unserved


def check_size(engine: Engine, ask: Ask) -> None:
    most = engine.config.limits.messages
    if ask.message_count > most:
        problem = f"The request has {ask.message_count} messages, and the most is {most} (limits.messages)."
        raise BadRequestError(problem, param="messages", code="too_many_messages")


def _mode(engine: Engine, grant: Grant, ask: Ask, agent: AgentSettings | None) -> Mode:
    caller, session = grant.caller, grant.session
    usual = "auto" if agent else (session and session.record.mode) or caller.key.mode or engine.config.default_mode
    if not caller.pinned:
        return ask.options.mode or ("auto" if ask.options.tools else usual)
    whole = replace(grant, limits=[agent.tools] if agent else [])  # whatever this request narrows it to
    pinned.check_request(ask, usual, lambda name: name in engine.executor.registry and whole.allows(name))
    return usual


async def _instructions(engine: Engine, grant: Grant, agent: AgentSettings | None, mode: Mode) -> tuple[str, ...]:
    parts = []
    if agent:
        parts += [DEFAULT_PROMPT if agent.system_prompt is None else agent.system_prompt, agent.system_prompt_extra]
    if mode == "auto":
        parts += await engine.executor.instructions(grant)
    return tuple(filter(None, parts))


def _check_model(grant: Grant, name: str, fields: Iterable[str]) -> None:
    if request := current_request.get():  # now, so that a refusal is counted under its model
        request.model = name
    key, only = grant.caller.key, grant.session.record.model if grant.session else None
    if not matches(key.models, name):
        raise ForbiddenError(f"This key is not permitted to use the model {name[:200]!r}.", param="model")
    if only and name != only:
        raise ForbiddenError(f"This session is only permitted to use the model {only!r}.", param="model")
    if only or key.models is not None:
        # Some providers read names in any case, and some take a list of other models to try.
        for given in fields:
            if given.casefold() in ("model", "models", "messages") and given not in ("model", "messages"):
                raise ForbiddenError(f"{given} is not permitted where the model is restricted.", param=given)


def check_path(caller: Caller, path: str) -> None:
    caller.require_key()
    if {".", ".."} & set(path.split("/")) or not path.isprintable() or any(mark in path for mark in "%\\;"):
        raise BadRequestError(f"{path[:200]!r} is not a path of the OpenAI API.")
    if not matches(caller.key.relay_paths, path):
        raise ForbiddenError(f"This key is not permitted to use /{path[:200]}; see its relay_paths.")


async def admit_other_path(engine: Engine, caller: Caller, request: Passthrough) -> tuple[Grant, Passthrough]:
    """Returns the request with its model, and less its `gateway` object."""
    routing, fields = _Routing(), {}
    if request.body and "multipart/" not in request.headers.get("content-type", "").lower():
        body, limits = request.body, engine.config.limits
        await off_loop_if_heavy(body, lambda: check_body(body, limits.json_depth, limits.json_values), HEAVY_BYTES)
        routing, fields = decode(request.body, _ROUTING), fields_in(request.body)
        request = replace(request, body=msgspec.json.encode(fields), model=routing.model)
    grant = await engine.access.grant(caller, (routing.gateway or GatewayOptions()).fill_from(request.headers))
    if routing.model in engine.agents:
        problem = f"{routing.model!r} is an agent, which cannot answer at this path. Name a model of the provider's."
        raise BadRequestError(problem, param="model")
    if request.body:
        _check_model(grant, routing.model or "", fields)
    return grant, request
