"""Links that open one cited passage in a browser, which has no key to send.

A link carries who was given it. Whoever follows it reads the passage as that caller would now, so it passes the same
hooks, and stops working when the key, the session or the right to the collection ends.
"""

from typing import Any

import msgspec
from msgspec import Struct

from gateway.core.options import GatewayOptions
from gateway.errors import ForbiddenError
from gateway.executor.holders import Holder
from gateway.executor.links import Links
from gateway.formatters import plain
from gateway.identity import Access, Policy, Principal

PATH = "/passages"
_MAX_TICKET_BYTES = 4000
"""Sealed, it is a third longer, and many proxies refuse a URL of over 8,000 characters."""


class Ticket(Struct, array_like=True, frozen=True):
    collection: str
    doc_id: str
    label: str
    holder: Holder
    user: str | None
    session_id: str | None
    """The session whose permissions hold. A chain of responses has none."""
    context: Any
    """Null where it is the session's."""


def link_to(links: Links, policy: Policy, collection: str, doc_id: str, label: str) -> str | None:
    """None if the request's `context` is too large for a link to carry."""
    session = policy.session
    context = None if session and policy.context == session.record.context else plain(policy.context)
    session_id = session.session_id if session else None
    ticket = Ticket(collection, doc_id, label, Holder.of(policy), policy.user, session_id, context)
    encoded = msgspec.json.encode(ticket)
    return links.sealed_url(PATH, encoded) if len(encoded) <= _MAX_TICKET_BYTES else None


async def follow(links: Links, access: Access, sealed: str) -> tuple[Ticket, Policy]:
    ticket = msgspec.json.decode(links.unseal(PATH, sealed), type=Ticket)
    key = ticket.holder.key(access)
    if await ticket.holder.has_lost_session(access, key):
        raise ForbiddenError("The session that was given this link has ended.")
    options = GatewayOptions(session_id=ticket.session_id, context=ticket.context)
    return ticket, await access.policy(Principal.of(key, ticket.user), options)
