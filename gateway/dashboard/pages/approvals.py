"""The calls that wait for a person."""

from litestar import Response, get

from gateway.api.request import ApiRequest
from gateway.dashboard.rendering import page


@get("/approvals")
async def approvals_page(request: ApiRequest) -> Response[str]:
    guarded = [listing.name for listing in request.services.registry if listing.approval]
    return await page(request, "approvals.html", waiting=await request.services.approvals.pending(), guarded=guarded)
