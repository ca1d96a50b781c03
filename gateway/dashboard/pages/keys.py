"""The keys, and forms to make and to change one."""

from datetime import UTC, datetime, time

import msgspec
from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.keys import key_admin
from gateway.api.request import ApiRequest
from gateway.config import KeySettings
from gateway.dashboard.rendering import page
from gateway.errors import NotFoundError, UnavailableError
from gateway.records.ledger.usage import UsageQuery

_LISTS = [each.name for each in msgspec.structs.fields(KeySettings) if each.type == list[str] | None]
"""The settings that narrow a key to some names, such as its models."""


@get("/keys")
async def keys_page(request: ApiRequest) -> Response[str]:
    services = request.services
    month = datetime.combine(datetime.now(UTC).date().replace(day=1), time(), UTC)
    try:
        spent = {row.key: row.usd for row in await services.ledger.usage(UsageQuery(group_by=["key"], since=month))}
    except UnavailableError:
        spent = {}
    keys = sorted(await key_admin(services).list(revoked=True), key=lambda key: key.state == "revoked")
    is_forgetful = services.config.stores_in_memory
    return await page(request, "keys.html", keys=keys, lists=_LISTS, spent=spent, is_forgetful=is_forgetful)


@get("/key")
async def key_page(request: ApiRequest, name: FromQuery[str]) -> Response[str]:
    for key in await key_admin(request.services).list():
        if key.name == name and key.source == "api":
            return await page(request, "key.html", key=key, lists=_LISTS)
    raise NotFoundError(f"There is no key named {name[:128]!r} that can be changed here. It may have been revoked.")
