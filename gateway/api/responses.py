"""OpenAI's Responses API."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from litestar import delete, get, post
from litestar.params import FromPath, FromQuery, QueryParameter
from litestar.types import ASGIApp
from msgspec import Raw

from gateway.api import turns
from gateway.api.exchange import Exchange
from gateway.api.following import follow
from gateway.api.request import ApiRequest
from gateway.dialects import RESPONSES
from gateway.dialects.faults import lacks_api
from gateway.dialects.responses import objects
from gateway.dialects.sink import Collector
from gateway.errors import BadRequestError, UpstreamError
from gateway.runs.following import Feed
from gateway.runs.records import PartName, StoredRun
from gateway.runs.responses import not_found

Order = FromQuery[Literal["asc", "desc"]]
PageSize = Annotated[int, QueryParameter(ge=1, le=100)]


@post("/responses", status_code=200)
async def create_response(request: ApiRequest) -> ASGIApp:
    """Answer in the Responses API, in either mode. A call that the gateway ran is an `mcp_call` item."""
    return await turns.take_turn(request, RESPONSES)


@post("/responses/input_tokens", status_code=200)
async def count_input_tokens(request: ApiRequest) -> ASGIApp:
    """The provider's count of a request that would be relayed, and otherwise an estimate."""
    return await turns.count(request, RESPONSES, "responses/input_tokens", object="response.input_tokens")


@post("/responses/compact", status_code=200, include_in_schema=False)
async def compact_response(request: ApiRequest) -> ASGIApp:
    """Make a conversation short. The gateway does it with any model, unless the request can go to its provider."""
    request.principal.require_unpinned()
    return await turns.compact(request)


@get("/responses/{response_id:str}")
async def retrieve_response(
    request: ApiRequest,
    response_id: FromPath[str],
    stream: FromQuery[bool] = False,
    starting_after: Annotated[int, QueryParameter(ge=-1)] = -1,
) -> ASGIApp:
    """A stored response, as it stands. A background one can be streamed, from its start or from any event on."""
    runs = request.services.runs

    async def answer(run: StoredRun, exchange: Exchange) -> None:
        body = run.parts["response"]
        if stream:
            await follow(exchange, _feed_of(request, run, "streamed again"), runs.gate, starting_after)
        elif body is None and run.record.is_background:
            await exchange.json(Raw(await runs.as_it_stands(_feed_of(request, run, "polled"))))
        else:
            await exchange.json(Raw(body or b"null"))

    return await _about(request, response_id, "", answer, "response", "task")


@delete("/responses/{response_id:str}", status_code=200)
async def delete_response(request: ApiRequest, response_id: FromPath[str]) -> ASGIApp:
    """Delete a stored response. Later ones of its chain go on working."""
    request.principal.require_unpinned()
    services = request.services
    path = f"responses/{response_id}"
    run = await services.engine.responses.find(request.principal, response_id)
    if run is None:
        return await _ask_first_provider(request, response_id, path)

    async def work(exchange: Exchange) -> None:
        """Our record goes last, so that a deletion which the provider fails can be tried again."""
        upstream = run.record.upstream
        if upstream and services.models.named(upstream):
            try:
                await turns.ask_provider(upstream, request, path, Collector())
            except UpstreamError as error:
                if error.status != 404 and not lacks_api(error):
                    raise
        await services.runs.delete(run)
        await exchange.json({"id": response_id, "object": "response.deleted", "deleted": True})

    return Exchange(request, work)


@get("/responses/{response_id:str}/input_items")
async def list_input_items(
    request: ApiRequest,
    response_id: FromPath[str],
    after: FromQuery[str | None] = None,
    limit: PageSize = 20,
    order: Order = "desc",
) -> ASGIApp:
    """The items of the request that made a response."""

    async def answer(run: StoredRun, exchange: Exchange) -> None:
        items = await request.services.engine.responses.input_items(run)
        if order == "desc":
            items.reverse()
        await exchange.json(objects.page(items, after, limit))

    return await _about(request, response_id, "/input_items", answer)


@post("/responses/{response_id:str}/cancel", status_code=200)
async def cancel_response(request: ApiRequest, response_id: FromPath[str]) -> ASGIApp:
    """Stop a background response. One that has ended is left as it is."""
    runs = request.services.runs

    async def answer(run: StoredRun, exchange: Exchange) -> None:
        feed = _feed_of(request, run, "cancelled")
        cancelled = await runs.cancel(response_id)
        if cancelled is None:
            raise not_found(response_id)
        await exchange.json(Raw(cancelled.parts["response"] or await runs.as_it_stands(feed)))

    return await _about(request, response_id, "/cancel", answer, "task")


def _feed_of(request: ApiRequest, run: StoredRun, wanted: str) -> Feed:
    if feed := request.services.runs.feed_of(run, request.principal):
        return feed
    raise BadRequestError(f"Only a response that was made with `background: true` can be {wanted}.", param="id")


async def _about(
    request: ApiRequest,
    response_id: str,
    rest_of_path: str,
    answer: Callable[[StoredRun, Exchange], Awaitable[None]],
    *parts: PartName,
) -> ASGIApp:
    """Have the provider answer for a response that it stores, once it is clear that this is the caller's."""
    path = f"responses/{response_id}{rest_of_path}"
    run = await request.services.engine.responses.find(request.principal, response_id, *parts)
    if run is None:
        return await _ask_first_provider(request, response_id, path)

    async def work(exchange: Exchange) -> None:
        await answer(run, exchange)

    upstream = run.record.upstream
    if upstream and request.services.models.named(upstream):
        return turns.relay_to(upstream, request, path, otherwise=work)
    return Exchange(request, work)


async def _ask_first_provider(request: ApiRequest, response_id: str, path: str) -> ASGIApp:
    """About a response that the gateway has no record of."""
    if not turns.may_be_the_providers(request, path):
        raise not_found(response_id)
    return await turns.relay_path(request, path)


ROUTES = [
    create_response,
    count_input_tokens,
    compact_response,
    retrieve_response,
    delete_response,
    list_input_items,
    cancel_response,
]
