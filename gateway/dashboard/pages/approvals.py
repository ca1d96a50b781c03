"""The calls that wait for a person."""

import asyncio
from typing import Annotated

from litestar import Response, get
from litestar.params import QueryParameter

from gateway.api.approvals import is_own, pending_for
from gateway.api.request import ApiRequest
from gateway.dashboard.rendering import page

_PAGE_SIZE = 25


@get("/approvals")
async def approvals_page(request: ApiRequest, skip: Annotated[int, QueryParameter(ge=0)] = 0) -> Response[str]:
    approvals = request.services.approvals
    waiting = await pending_for(request)
    if skip >= len(waiting):  # the page that was asked for has been decided
        skip = 0
    shown = waiting[skip : skip + _PAGE_SIZE]
    conversations = await asyncio.gather(*(approvals.conversation(approval.id) for approval in shown))
    return await page(
        request,
        "approvals.html",
        waiting=waiting,
        shown=list(zip(shown, conversations, strict=True)),
        own={approval.id for approval in shown if is_own(request, approval)},
        skip=skip,
        page_size=_PAGE_SIZE,
        guarded=[
            listing.name
            for listing in request.services.registry
            if listing.approval and request.principal.key.may_approve(listing.name)
        ],
    )
