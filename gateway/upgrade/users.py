"""Entering what earlier formats stored in the indexes of its users, as far as it says whose it is."""

import msgspec

from gateway.core.ask import first_user
from gateway.session import SessionRecord, layout
from gateway.store import Change, users


class _Named(msgspec.Struct):
    """A response repeats these from its request."""

    user: str | None = None
    safety_identifier: str | None = None


def of_session(session: SessionRecord, home: str) -> list[Change]:
    """Who wrote to one that has no `user` is looked up in the ledger, when one of them is exported or erased."""
    if session.everybody or session.gone:
        return layout.linking(session, session.everybody)
    return [Change(home).put(layout.UNATTRIBUTED, b"%d" % session.last_entry)]


def named_in(response: bytes | None) -> str | None:
    named = msgspec.json.decode(response or b"{}", type=_Named)
    return first_user(named.user, named.safety_identifier)


def of_chain(chain: SessionRecord, name: str | None, caller: str, *, is_listed: bool) -> list[Change]:
    """Of some responses only the `caller` is known, which is the digest of their user."""
    if name:
        return layout.linking(chain, [name], is_listed=is_listed)
    if caller in ("", users.digest_of(chain.key, None)):
        return []
    return [Change(users.index_of(caller)).put(layout.link_of(chain), b"" if is_listed else layout.UNLISTED)]


def of_owner(caller: str, change: Change) -> Change:
    return users.add_owner(Change(users.index_of(caller)), change.owner, (each.expires for each in change.records))
