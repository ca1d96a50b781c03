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
    sightings = []
    has_untrusted = False
    for entry in entries:
        call = entry.call
        has_untrusted |= bool(entry.untrusted)
        if call:
            listing = tools.get(call.tool_name)
            has_untrusted |= bool(call.untrusted)
            if listing is None or not isinstance(call.arguments, dict):
                continue
            is_untrusted = bool(call.untrusted) or listing.untrusted
            has_untrusted |= is_untrusted
            sighting = Sighting(call.tool_name, None, listing.with_real_names(call.arguments))
            sighting.is_write = listing.writes(sighting.arguments)
            # After untrusted text, the model may have copied its arguments from that.
            sighting.may_reuse_arguments = call.success and not has_untrusted
            if call.success and not is_untrusted:
                sighting.data = listing.content_of(call.result)
            sightings.append(sighting)
        elif entry.role == "user" and entry.message and not entry.hidden:
            sightings.append(Sighting(USER, text_of(entry.message)))
    return sightings[-WINDOW:]


async def with_results(entries: Sequence[Entry], tape: Session) -> list[Entry]:
    """A tape keeps large results apart. The latest few are read back."""
    whole = list(entries)
    large = [index for index, entry in enumerate(entries) if entry.call and entry.apart]
    for index in large[-_MOST_RESTORED:]:
        whole[index] = await tape.reader.whole(entries[index])
    return whole
