"""A chat in the browser. Its script talks to the ordinary Responses routes, which are mounted here once more."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import msgspec
from litestar import Response, Router, get, post
from litestar.params import FromQuery
from msgspec import Struct

from gateway.api import responses
from gateway.api.approvals import is_own
from gateway.api.request import ApiRequest
from gateway.common.patterns import is_glob, matches
from gateway.config import PEOPLE_KEY
from gateway.dashboard.answers import answer_html
from gateway.dashboard.chat_history import ChatHistory, history_of
from gateway.dashboard.rendering import page, render
from gateway.errors import NotFoundError
from gateway.executor import Approval
from gateway.executor.waits import is_the_callers
from gateway.identity import Principal
from gateway.session import Session
from gateway.store.users import account_of, key_of


class AnswerText(Struct):
    text: str


class _Waiting(Struct):
    waiting_for: list[Approval] = []


class _Running(Struct):
    gateway: _Waiting


@get("/playground")
async def playground_page(
    request: ApiRequest, session: FromQuery[str] = "", model: FromQuery[str] = ""
) -> Response[str]:
    """A session that does not exist is made by its first message."""
    services, owner = request.services, _owner(request)
    key, session_id = owner.key.account, session or f"playground-{secrets.token_hex(4)}"
    found = await services.sessions.get_session(session_id, key=key)
    upstreams = [upstream.settings for upstream in services.models]
    named = [name for each in upstreams for name in (each.default_model, *each.models) if name and not is_glob(name)]
    if owner.key.models is not None:
        named += [name for name in owner.key.models if not is_glob(name)]
    pending = await services.approvals.pending()
    own = [each for each in pending if each.session_id == session_id and account_of(each.key, each.user) == key]
    return await page(
        request,
        "playground.html",
        configured=bool(upstreams),
        models=[name for name in dict.fromkeys([*services.engine.agents, *named]) if matches(owner.key.models, name)],
        chosen=model,
        key=key,
        is_anothers=owner is not request.principal,
        session_id=session_id,
        record=found.record if found else None,
        waiting=[each for each in pending if request.principal.key.may_approve(each.tool_name)],
        approvals=[*(_with_choices(request, each) for each in own), *await _confirmations(request, found)],
        most_file_bytes=services.config.limits.body_bytes * 3 // 4,  # they are sent in base64
    )


@get("/history")
async def read_history(request: ApiRequest, session: FromQuery[str], key: FromQuery[str]) -> ChatHistory:
    account = request.services.access.account(request.principal, key)
    found = await request.services.sessions.get_session(session, key=account)
    return await history_of(found, request.services.engine) if found else ChatHistory()


@post("/answer", status_code=200)
async def render_answer(request: ApiRequest) -> dict[str, str]:
    answer = await request.parse(AnswerText)
    return {"html": await asyncio.to_thread(answer_html, answer.text)}


@post("/arguments", status_code=200)
async def render_arguments(request: ApiRequest) -> dict[str, str]:
    """The body is a call's arguments. They are laid out here, since JavaScript would round a long number."""
    given = await request.parse(dict[str, Any])
    return {"html": (await asyncio.to_thread(render, request, "arguments.html", given=given)).content}


def _with_choices(request: ApiRequest, approval: Approval) -> tuple[Approval, bool, bool]:
    """Whether the visitor may approve it, and whether refuse it."""
    is_approver = request.principal.key.may_approve(approval.tool_name)
    return approval, is_approver and not is_own(request, approval), is_approver


async def _confirmations(request: ApiRequest, session: Session | None) -> list[tuple[Approval, bool, bool]]:
    """Those that the session's running response waits for, as `_with_choices` gives an approval."""
    services = request.services
    response_id = session.record.response_id if session else None
    feed = await services.runs.find(response_id) if response_id else None
    if feed is None:
        return []
    found = []
    for approval in msgspec.json.decode(await services.runs.as_it_stands(feed), type=_Running).gateway.waiting_for:
        if approval.kind == "confirmation":
            with suppress(NotFoundError):  # it has just been answered
                is_theirs = is_the_callers(await services.approvals.find(approval.id), request.principal)
                found.append((approval, is_theirs, is_theirs))
    return found


def _owner(request: ApiRequest) -> Principal:
    """The key that the query names. An admin could act as it anyway, with a token for one of its sessions."""
    name = request.services.access.account(request.principal, request.query_params.get("key") or None)
    if name == request.principal.key.account:
        return request.principal
    if key_of(name) == PEOPLE_KEY:
        raise NotFoundError("Only that person can go on with a session of theirs.", param="key")
    if key := request.services.access.keyring.named(name):
        return Principal.of(key)
    raise NotFoundError(f"There is no key named {name[:128]!r}, so its sessions cannot go on.", param="key")


async def _act_as_owner(request: Any, _: object) -> None:
    request.scope["auth"] = _owner(request)


_TURNS = [responses.create_response, responses.retrieve_response, responses.cancel_response]
router = Router(
    "/playground",
    route_handlers=[
        read_history,
        render_answer,
        render_arguments,
        Router("/", route_handlers=_TURNS, guards=[_act_as_owner]),
    ],
)
