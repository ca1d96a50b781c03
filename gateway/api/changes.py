"""Putting the changes that are made through the API into the audit trail, whichever route makes them."""

import re
from typing import Any
from urllib.parse import parse_qsl

from gateway.api.request import CONTEXT

_NO_CHANGES = ("/api/tools/", "/api/approvals/", "/api/knowledge/search")
"""They are posted to, but only read, or have events of their own."""
_ERASURE = re.compile(r"/api/users/[^/]+/?")


async def record_change(message: Any, scope: Any) -> None:
    """Litestar calls this before it sends each message, so the record is on disk before the reply begins."""
    if message["type"] != "http.response.start" or message["status"] >= 300 or scope["method"] in ("GET", "HEAD"):
        return
    path = scope["path"].removeprefix("/dashboard")
    principal = scope.get("auth")
    if principal is None:
        return
    is_admins_change = principal.admin and path.startswith("/api/") and not path.startswith(_NO_CHANGES)
    if not (is_admins_change or scope["method"] == "DELETE"):
        return
    services, activity = scope[CONTEXT]
    arguments = activity.change or dict(parse_qsl(scope["query_string"].decode("latin-1"))) or None
    kind = "admin" if principal.admin else "deletion"
    if _ERASURE.fullmatch(path):
        path = "/api/users/{user}"
    action = f"{scope['method']} {path}"
    key = principal.key.name
    user_key, user = activity.concerns or (key, activity.user)
    await services.ledger.keep_event(kind, key, action=action, arguments=arguments, user=user, user_key=user_key)
