"""The keys, and forms to make and to change one."""

from datetime import UTC, datetime, time

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.budgets import used_up, uses_of_budgets
from gateway.api.keys import key_admin
from gateway.api.request import ApiRequest
from gateway.config import KeySettings
from gateway.dashboard.rendering import page
from gateway.errors import NotFoundError, UnavailableError
from gateway.records.ledger.usage import UsageQuery

_DEFAULTS = KeySettings(name="new", key="-")


@get("/keys")
async def keys_page(request: ApiRequest) -> Response[str]:
    services = request.services
    month = datetime.combine(datetime.now(UTC).date().replace(day=1), time(), UTC)
    try:
        spent = {row.key: row.usd for row in await services.ledger.usage(UsageQuery(group_by=["key"], since=month))}
    except UnavailableError:
        spent = {}
    keys = sorted(await key_admin(services).list(revoked=True), key=lambda key: key.state == "revoked")
    return await page(
        request,
        "keys.html",
        keys=keys,
        defaults=_DEFAULTS,
        spent=spent,
        used_up=used_up(await uses_of_budgets(services.access)),
        is_forgetful=services.config.stores_in_memory,
    )


@get("/key")
async def key_page(request: ApiRequest, name: FromQuery[str]) -> Response[str]:
    for key in await key_admin(request.services).list():
        if key.name == name and key.source == "api":
            access = request.services.access
            return await page(
                request,
                "key.html",
                key=key,
                used_up=used_up(await uses_of_budgets(access, name)),
                is_own=request.principal.key.name == name,
                is_no_other_admin=not access.keyring.has_admin(besides=name),
            )
    raise NotFoundError(f"There is no key named {name[:128]!r} that can be changed here. It may have been revoked.")
