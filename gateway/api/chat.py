"""Chat Completions, the list of models, and OpenAI's other paths."""

from typing import Any

from litestar import HttpMethod, get, post, route
from litestar.params import FromPath
from litestar.types import ASGIApp
from msgspec import UNSET, Struct, UnsetType

from gateway.api import turns
from gateway.api.request import ApiRequest
from gateway.common.patterns import matches
from gateway.dialects import CHAT
from gateway.errors import NotFoundError


class ModelList(Struct):
    data: list[dict[str, Any]]
    object: str = "list"
    has_more: bool | UnsetType = UNSET


@post("/chat/completions", status_code=200)
async def create_chat_completion(request: ApiRequest) -> ASGIApp:
    """Answer a conversation, by relaying it (standard mode) or by running the gateway's tools for it (auto mode)."""
    return await turns.take_turn(request, CHAT)


@get("/models")
async def list_models(request: ApiRequest) -> ModelList:
    """The agents, and the models of every upstream, that the caller may use."""
    models = ModelList(await _models(request))
    if "anthropic-version" in request.plain_headers:
        models.has_more = False
    return models


@get("/models/{model:path}")
async def retrieve_model(request: ApiRequest, model: FromPath[str]) -> dict[str, Any]:
    """One agent or model."""
    name = model.lstrip("/")
    for each in await _models(request):
        if each["id"] == name:
            return each
    raise NotFoundError(f"There is no model {name[:200]!r}.", param="model", code="model_not_found")


@route(
    "/{path:path}",
    http_method=[HttpMethod.GET, HttpMethod.POST, HttpMethod.PUT, HttpMethod.PATCH, HttpMethod.DELETE],
    include_in_schema=False,
)
async def relay_other_path(request: ApiRequest, path: FromPath[str]) -> ASGIApp:
    """Any other path of the OpenAI API that the key's `relay_paths` match."""
    return await turns.relay_path(request, path.strip("/"))


async def _models(request: ApiRequest) -> list[dict[str, Any]]:
    principal = request.principal
    agents = request.services.engine.agents
    pinned = principal.pinned or None
    listed = [{"id": name, "object": "model", "created": 0, "owned_by": "toolway"} for name in agents]
    listed += [model for model in await request.services.models.models() if model["id"] not in agents]
    if "anthropic-version" in request.plain_headers:  # Anthropic's SDKs need these
        listed = [
            {"type": "model", "display_name": each["id"], "created_at": "1970-01-01T00:00:00Z"} | each
            for each in listed
        ]
    return [each for each in listed if matches(principal.key.models, str(each["id"])) and pinned in (None, each["id"])]


MODEL_ROUTES = [list_models, retrieve_model]
ROUTES = [create_chat_completion, *MODEL_ROUTES, relay_other_path]
