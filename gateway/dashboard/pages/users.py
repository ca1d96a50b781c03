"""Each key's named users, with their sessions, an export and erasure."""

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.dashboard.rendering import page
from gateway.runs import users

_SHOWN = 50


@get("/users")
async def users_page(
    request: ApiRequest, key: FromQuery[str] = "", q: FromQuery[str] = "", after: FromQuery[str] = ""
) -> Response[str]:
    engine = request.services.engine
    keys = await users.keys_with_users(engine)
    rows = []
    for each in [key] if key else keys:
        if q and not after and await users.is_known(engine, each, q):
            rows.append((each, q))
        names = await users.list_users(engine, each, max(after, q), _SHOWN + 1)
        rows += [(each, name) for name in names if name.startswith(q)]
    rows.sort(key=lambda row: row[1])
    last = rows[_SHOWN - 1][1] if len(rows) > _SHOWN else None
    shown = [row for row in rows if last is None or row[1] <= last]  # several keys may have a user of one name
    return await page(request, "users.html", rows=shown, keys=keys, query={"key": key, "q": q}, last=last)
