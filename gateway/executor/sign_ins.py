"""Links that lead a user to sign in to an MCP server, and the background runs that wait until they have.

A link is a record in the user's vault, and its ticket says where that is. So it works once, and goes with the user.
"""

import secrets
import time
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from gateway.common import tickets
from gateway.core.encoding import json_text
from gateway.errors import ConflictError, ForbiddenError, NotFoundError
from gateway.executor.calls import CallSite, Question, ToolCall
from gateway.executor.credentials import Credentials, UserVault
from gateway.executor.holders import Holder
from gateway.executor.links import Links
from gateway.executor.waits import Waits
from gateway.formatters import SignInLink
from gateway.identity import Access, Policy
from gateway.store import Change, Store, User
from gateway.tools.source import Source
from gateway.toolspec import ToolError

ROUTE = "/dashboard/connect"
LINK_SECONDS = 600

_LINKS = "sign-in-links:1"
_FLOWS = "sign-in-flows:1"
_WAIT_SECONDS = 30 * 86400


class Errand(msgspec.Struct, frozen=True):
    """Who is to sign in where."""

    keeper: str
    """The key under which the user's credentials lie."""
    user: str
    server: str
    nonce: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))


class _LinkRecord(msgspec.Struct):
    holder: Holder
    challenge: str | None


class OpenLink(NamedTuple):
    errand: Errand
    challenge: str | None
    stored: str


class SignIns:
    def __init__(self, credentials: Credentials, store: Store, waits: Waits, links: Links) -> None:
        self._credentials = credentials
        self._store = store
        self._waits = waits
        self._key = credentials.secret_key
        self._links = links

    def vault(self, errand: Errand) -> UserVault:
        return self._credentials.vault(errand.keeper, errand.user)

    # Links

    async def link(self, policy: Policy, user: str, server: str, challenge: str | None = None) -> SignInLink:
        errand = Errand(policy.principal.key.keeper, user, server)
        record = json_text(_LinkRecord(Holder.of(policy), challenge))
        await self.vault(errand).swap(f"link/{errand.nonce}", None, record, time.time() + LINK_SECONDS)
        return SignInLink(server, f"{self._links.base}{ROUTE}?ticket={quote(self._seal(_LINKS, errand))}")

    async def open(self, ticket: str, access: Access) -> OpenLink:
        """This does not use it up, since a chat app may fetch a link to show a preview."""
        errand = self._unseal(_LINKS, ticket)
        if errand is None:
            raise ForbiddenError("This link is not valid. It may have been cut short or changed.")
        stored = await self.vault(errand).get(f"link/{errand.nonce}")
        if stored is None:
            raise _used_up()
        record = msgspec.json.decode(stored, type=_LinkRecord)
        record.holder.key(access)
        return OpenLink(errand, record.challenge, stored)

    async def use_up(self, link: OpenLink) -> None:
        if not await self.vault(link.errand).swap(f"link/{link.errand.nonce}", link.stored, None):
            raise _used_up()

    # The browser, while it is at the authorization server

    def cookie(self, errand: Errand) -> str:
        return self._seal(_FLOWS, errand)

    def errand_in(self, cookie: str) -> Errand | None:
        return self._unseal(_FLOWS, cookie)

    def _seal(self, purpose: str, errand: Errand) -> str:
        return tickets.seal(self._key.keys_for(purpose)[0], msgspec.json.encode(errand))

    def _unseal(self, purpose: str, ticket: str) -> Errand | None:
        unsealed = tickets.unseal(self._key.keys_for(purpose), ticket)
        return msgspec.json.decode(unsealed.contents, type=Errand) if unsealed else None

    # Calls

    async def let_through(self, site: CallSite, source: Source, call: ToolCall) -> bool:
        """False: the call is made again once its user has signed in. Raises `ToolError` if they must, and it cannot."""
        ctx = call.ctx
        is_lacking = await source.lacks_sign_in(ctx)
        resumable = site.resumable(ctx.call_id, "sign_in")
        if resumable and (is_lacking or resumable.announced):
            assert ctx.user
            question = Question("sign_in", server=source.name, message=f"Sign in to {source.name}.")
            if not resumable.announced:
                link = await self.link(site.policy, ctx.user, source.name)
                question = question._replace(url=link.url)
                await self._note_wait(site.policy, ctx.user, source.name, resumable.approval_id)
            answer = await self._waits.ask(site, call, question, site.awaiting_approval)
            if answer is None:
                if not await source.lacks_sign_in(ctx):  # they did so as the wait was being stored
                    await self._end_wait(resumable.approval_id, ctx.user, site.policy.principal.key.keeper)
                return False
            site.decided(ctx.call_id, "sign_in", answer)
            if not (answer.approve or answer.decided_by is None):
                raise ToolError(f"The user declined to sign in to {source.name}, so nothing was run.")
        if is_lacking:
            raise await ctx.host.sign_in_first(source.name, None)
        return True

    async def signed_in(self, errand: Errand) -> None:
        """Wake the runs that wait for it."""
        home = User(self._store, errand.keeper, errand.user).home
        async for record in self._store.records(home, "sign-in-wait:"):
            if record.value.decode() == errand.server:
                await self._end_wait(record.name.partition(":")[2], errand.user, errand.keeper)
                await self._store.commit(Change(home).delete(record.name))

    async def _note_wait(self, policy: Policy, name: str, server: str, wait_id: str) -> None:
        user = User(self._store, policy.principal.key.keeper, name)
        expires = time.time() + _WAIT_SECONDS
        await user.commit(Change(user.home).put(f"sign-in-wait:{wait_id}", server.encode(), expires=expires))

    async def _end_wait(self, wait_id: str, user: str, keeper: str) -> None:
        with suppress(NotFoundError, ConflictError):  # it has ended already
            await self._waits.decide(wait_id, True, by=user, with_key=keeper)


def _used_up() -> ForbiddenError:
    return ForbiddenError("This link has been used, or has expired. Ask for a new one.", code="link_expired")
