"""`after_untrusted`: a conversation that holds a stranger's text may no longer call some tools freely."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from gateway.executor.calls import CallSite
from gateway.executor.registry import Listing, Tools
from gateway.session import Entry, Session
from gateway.session.records import Untrusted
from gateway.session.tape import UNREAD
from gateway.store import Store
from gateway.toolspec import ToolError

FINDING = "untrusted"


class _Finding(msgspec.Struct):
    read_to: int = 0
    tools: list[str] = []
    """Those that were untrusted at the time."""
    cause: Untrusted | None = None


@contextmanager
def admitting(site: CallSite, call_id: str, listing: Listing | None) -> Iterator[Untrusted | None]:
    """Gives an untrusted call that began before this one at the same site.

    The calls of a step run at once, so an untrusted one counts from its start. It stops counting if it is refused.
    """
    earlier = next(iter(site.untrusted.values()), None)
    is_new = bool(listing and listing.untrusted and site.policy.allows(listing.name)) and call_id not in site.untrusted
    if listing and is_new:
        site.untrusted[call_id] = Untrusted(tool_name=listing.name, call_id=call_id)
    try:
        yield earlier
    except ToolError:
        if is_new:
            del site.untrusted[call_id]
        raise


async def check(
    site: CallSite, listing: Listing, earlier: Untrusted | None, tools: Tools, store: Store
) -> Untrusted | None:
    """The result that makes this call need approval, if one does. Raises `ToolError` if it forbids the call."""
    if listing.after_untrusted == "allow":
        return None
    cause = earlier or _among([entry for entry in site.history if entry is not site.open_step], tools)
    if not cause and site.policy.session:
        cause = await _on_the_tape(site.policy.session, site.open_step, tools, store)
    if not cause and site.chain:
        cause = await _before_the_bookmark(site.chain, site, tools, store)
    if cause and listing.after_untrusted == "deny":
        raise ToolError(
            f"The tool {listing.name!r} is not permitted once the conversation holds untrusted text, "
            f"as it does from {cause.tool_name} (call {cause.call_id}). Tell the user that it did not run."
        )
    return cause


async def _before_the_bookmark(chain: Session, site: CallSite, tools: Tools, store: Store) -> Untrusted | None:
    """In the part of the history that has not been read. The other branches of a chain do not count."""
    unread = [depth for depth, entry in enumerate(site.history) if entry is UNREAD]
    if not unread or not await _on_the_tape(chain, site.open_step, tools, store):
        return None
    tape = await chain.tape()
    first_read = site.history[unread[-1] + 1]
    return _among(tape.path_to(tape.message(first_read.id)), tools)


async def _on_the_tape(session: Session, open_step: Entry | None, tools: Tools, store: Store) -> Untrusted | None:
    """On any branch, and among direct calls. A note says how far the tape has been read, so each part is read once.

    The calls of the `open_step` count only from their start, so its message is left for a later reading.
    """
    note = await store.value(session.home, FINDING)
    known = msgspec.json.decode(note, type=_Finding) if note else _Finding()
    names = sorted(each.name for each in tools if each.untrusted)
    finding = known if known.cause or known.tools == names else _Finding(tools=names)
    while not finding.cause and (entries := await session.entries(finding.read_to)):
        closed = [entry for entry in entries if not (open_step and entry.id == open_step.id)]
        finding = _Finding(entries[-1].id, names, _among(closed, tools))
    if open_step and open_step.id:
        finding.read_to = min(finding.read_to, open_step.id - 1)
    if finding != known:
        await store.commit(session.change().put(FINDING, msgspec.json.encode(finding)))
    return finding.cause


def _among(entries: Sequence[Entry], tools: Tools) -> Untrusted | None:
    """Names count as well as marks, for calls that the client ran, and for tools that became untrusted later."""
    records = [entry.call for entry in entries if entry.call]
    marks = [record.untrusted for record in records] + [entry.untrusted for entry in entries]
    if marked := next(filter(None, marks), None):
        return marked
    failed = {record.call_id for record in records if not record.success}
    calls = [(record.tool_name, record.call_id) for record in records]
    for entry in entries:
        asked = (entry.message or {}).get("tool_calls") or ()
        calls += [((call.get("function") or {}).get("name", ""), call["id"]) for call in asked]
    for name, call_id in calls:
        if (listing := tools.get(name)) and listing.untrusted and call_id not in failed:
            return Untrusted(tool_name=name, call_id=call_id)
    return None
