"""Who called which tool, who decided, and who changed what."""

from litestar import Response, get

from gateway.api.request import ApiRequest
from gateway.dashboard.filters import FilterForm
from gateway.dashboard.rendering import ledger_page

_FIELDS = ("kind", "tool", "key", "user", "approver", "session_id")


@get("/audit")
async def audit_page(request: ApiRequest) -> Response[str]:
    form = FilterForm.of(request, _FIELDS)
    events, older = await request.services.ledger.events(form.filter)
    return await ledger_page(request, "audit.html", form=form, events=events, older=older)
