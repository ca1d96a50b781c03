"""Entering what earlier formats stored in the indexes of its users, as far as it says whose it is."""

import msgspec

from gateway.core.ask import first_user
from gateway.runs.records import DAY, RunRecord
from gateway.runs.users.unowned import Unowned
from gateway.session import SessionRecord, layout, values
from gateway.store import Change, Store, users


class _Named(msgspec.Struct):
    """A response repeats these from its request. Only a provider's has the `user`."""

    user: str | None = None
    safety_identifier: str | None = None


class _Usage(msgspec.Struct):
    input_tokens: int = 0
    output_tokens: int = 0


class _Used(msgspec.Struct):
    usage: _Usage | None = None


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


async def of_unnamed_chain(store: Store, chain: SessionRecord, run: RunRecord, response: bytes | None) -> list[Change]:
    """It is theirs who began it."""
    usage = msgspec.json.decode(response or b"{}", type=_Used).usage
    tokens = (usage.input_tokens, usage.output_tokens) if usage else None
    found = Unowned(layout.home_of(chain.key, chain.session_id), chain.key, tokens, is_listed=not run.is_relayed)
    if run.is_relayed:
        return [found.listing("expires", run.expires_at, run.expires_at)] if run.expires_at else []
    if run.parent or not (run.position and run.position.entry_id):
        return []
    row = await store.value(found.home, layout.entry_name(chain, run.position.entry_id))
    if row is None:
        return []
    return [found.listing("written", values.unpack(row).created_at.timestamp(), chain.expires_at)]


def of_claim(home: str, expires: float) -> Change:
    return Unowned(home).listing("written", expires - DAY, expires)


def of_owner(caller: str, change: Change) -> Change:
    return users.add_owner(Change(users.index_of(caller)), change.owner, (each.expires for each in change.records))
