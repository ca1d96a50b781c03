"""The chat element in the dashboard. It talks to the ordinary routes, which are mounted here once more."""

import secrets
from typing import Any

from litestar import Response, Router, get
from litestar.params import FromQuery

from gateway.api import responses
from gateway.api.request import ApiRequest
from gateway.common.patterns import is_glob, matches
from gateway.config import PEOPLE_KEY
from gateway.dashboard.rendering import page
from gateway.errors import NotFoundError
from gateway.identity import Principal
from gateway.session import Session
from gateway.store.users import key_of


@get("/playground")
async def playground_page(
    request: ApiRequest, session: FromQuery[str] = "", model: FromQuery[str] = ""
) -> Response[str]:
    """A session that does not exist is made by its first message."""
    services = request.services
    owner = _owner(request)
    session_id = session or f"playground-{secrets.token_hex(4)}"
    found = await services.sessions.get_session(session_id, key=owner.key.account)
    upstreams = [upstream.settings for upstream in services.models]
    named = [name for each in upstreams for name in (each.default_model, *each.models) if name and not is_glob(name)]
    if owner.key.models is not None:
        named += [name for name in owner.key.models if not is_glob(name)]
    models = [name for name in dict.fromkeys([*services.engine.agents, *named]) if matches(owner.key.models, name)]
    return await page(
        request,
        "playground.html",
        configured=bool(upstreams),
        models=models,
        chosen=await _model_to_go_on_with(found, model, models),
        key=owner.key.account,
        is_anothers=owner is not request.principal,
        session_id=session_id,
        record=found.record if found else None,
    )


async def _model_to_go_on_with(session: Session | None, asked: str, models: list[str]) -> str:
    """Empty where the tape does not say who has been answering. Another agent could have tools that this one lacks."""
    if session and session.record.model:
        return session.record.model
    if asked:
        return asked
    branch = (await session.tape()).branch if session else []
    if branch:
        return next((entry.model for entry in reversed(branch) if entry.model), "")
    return models[0] if models else ""


def _owner(request: ApiRequest) -> Principal:
    """The key that the query names. An admin could act as it anyway, with a token for one of its sessions."""
    name = request.services.access.account(request.principal, request.query_params.get("key") or None)
    if name == request.principal.key.account:
        return request.principal
    if key_of(name) == PEOPLE_KEY:
        raise NotFoundError("Only that person can go on with a session of theirs.", param="key")
    if key := request.services.access.keyring.named(name):
        owner = Principal.of(key)
        owner.operator = request.principal.key.account
        return owner
    raise NotFoundError(f"There is no key named {name[:128]!r}, so its sessions cannot go on.", param="key")


async def _act_as_owner(request: Any, _: object) -> None:
    request.scope["auth"] = _owner(request)


router = Router(
    "/playground", route_handlers=[responses.create_response, responses.cancel_response], guards=[_act_as_owner]
)
