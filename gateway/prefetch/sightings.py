"""A conversation's latest entries as sightings. This is where untrusted text is kept out."""

from collections.abc import Sequence

from gateway.core.messages import text_of
from gateway.executor.registry import Tools
from gateway.prefetch.learner import WINDOW
from gateway.prefetch.places import USER, Sighting
from gateway.session import Entry, Session

ENTRIES = 2 * WINDOW
"""As many as hold a window of sightings: the model's own messages are none."""
_MOST_RESTORED = 2


def sightings_of(entries: Sequence[Entry], tools: Tools) -> list[Sighting]:
    """The latest `WINDOW` of them."""
    sightings = []
    has_untrusted = False
    for entry in entries:
        if entry.untrusted:
            has_untrusted = True
        call = entry.call
        if call is None:
            if entry.role == "user" and entry.message and not entry.hidden:
                sightings.append(Sighting(USER, text_of(entry.message)))
            continue
        if call.untrusted:
            has_untrusted = True
        listing = tools.get(call.tool_name)
        if listing is None or not isinstance(call.arguments, dict):
            continue
        data = None
        if call.untrusted or listing.untrusted:
            has_untrusted = True
        elif call.success:
            data = listing.content_of(call.result)
        arguments = listing.with_real_names(call.arguments)
        # After untrusted text, the model may have copied its arguments from that.
        may_reuse_arguments = call.success and not has_untrusted
        sightings.append(Sighting(call.tool_name, data, arguments, may_reuse_arguments, listing.writes(arguments)))
    return sightings[-WINDOW:]


async def with_results(entries: Sequence[Entry], tape: Session) -> list[Entry]:
    """A tape keeps large results apart. The latest few are read back."""
    whole = list(entries)
    large = [index for index, entry in enumerate(entries) if entry.call and entry.apart]
    for index in large[-_MOST_RESTORED:]:
        whole[index] = await tape.reader.whole(entries[index])
    return whole
