"""Links that a browser can open, since a ticket stands in for a key."""

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import quote

import msgspec

from gateway.common import tickets
from gateway.common.secret_key import SecretKey
from gateway.errors import ForbiddenError, NotFoundError
from gateway.executor.holders import Holder
from gateway.identity import Access, Policy

own_url: ContextVar[Callable[[], str]] = ContextVar("own_url", default=str)
"""Gives the gateway's address as the present request has it. Outside a request it is empty."""


class Links:
    def __init__(self, key: SecretKey, workspaces: Path, seconds: float, public_url: str | None) -> None:
        self._key = key
        self._workspaces = workspaces
        self._seconds = seconds
        self._public_url = public_url

    @property
    def base(self) -> str:
        """How each link begins."""
        return (self._public_url or own_url.get()()).rstrip("/")

    def url(self, policy: Policy, path: str) -> str | None:
        """None for a workspace that is a folder of the user's own, as on the command line."""
        workspace = policy.workspace
        if workspace.parent.parent != self._workspaces:
            return None
        route = _file_route(f"{workspace.parent.name}/{workspace.name}/{path}")
        return self.sealed_url(route, msgspec.json.encode(Holder.of(policy).shortened(policy)))

    async def follow(self, access: Access, address: str, ticket: str) -> tuple[Path, str]:
        """The workspace and the path that a link leads to."""
        given_to = msgspec.json.decode(self.unseal(_file_route(address), ticket), type=Holder)
        if await given_to.has_lost_session(access, given_to.key(access)):
            raise NotFoundError("The file of this link has been deleted, with its session or its response.")
        kind, folder, path = address.split("/", 2)
        return self._workspaces / kind / folder, path

    def sealed_url(self, route: str, contents: bytes) -> str:
        """A link to the route, with a ticket that is good there alone."""
        ticket = tickets.seal(self._keys_for(route)[0], contents)
        return f"{self.base}{route}?ticket={quote(ticket)}"

    def unseal(self, route: str, ticket: str) -> bytes:
        unsealed = tickets.unseal(self._keys_for(route), ticket)
        if unsealed is None:
            raise ForbiddenError("This link is not valid. It may have been cut short or changed.")
        if unsealed.age > self._seconds:
            raise ForbiddenError("This link has expired (limits.link_seconds).", code="link_expired")
        return unsealed.contents

    def _keys_for(self, route: str) -> list[bytes]:
        return self._key.keys_for(f"tickets:2:{route}")


def _file_route(address: str) -> str:
    return f"/files/{quote(address)}"
