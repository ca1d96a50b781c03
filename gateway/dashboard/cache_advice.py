"""What the traffic so far says about the cache's settings. Advice needs evidence, and none of it against."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gateway.cache.prompts import PromptChanges
from gateway.cache.store import CacheBounds, Counts
from gateway.dashboard import figures
from gateway.executor import Listing
from gateway.prefetch import Foreseen

_LEAST_CALLS = 3
_LEAST_SHARE = 0.2
_SCOPES = ("session", "caller", "key", "global")
_SHARED_WITH = {"caller": "another of the same user's places", "key": "another user", "global": "another key or person"}


class Advice(NamedTuple):
    title: str
    why: str
    yaml: str


def advise(
    listings: Iterable[Listing], counts: Counts, limits: CacheBounds, foreseen: Mapping[str, Foreseen]
) -> list[Advice]:
    advice: list[Advice] = []
    for listing in listings:
        of_tool = counts.get(listing.name, Counter())
        if listing.cache:
            advice += _wider_scope(listing, of_tool)
            advice += _longer_ttl(listing, of_tool, limits["ttl"])
            advice += _prefetching(listing, foreseen.get(listing.name))
        else:
            advice += _caching(listing, of_tool)
    return [*advice, *_more_room(sum(counts.values(), Counter()), limits)]


def explain(changes: PromptChanges) -> str:
    """Where an agent's prompts mostly first differ, and what to do about it."""
    most = max(changes.tools, changes.system, changes.history)
    if not most:
        return "Each prompt begins as an earlier one did."
    often = "on every request" if most == changes.turns else f"on {most:,} of {changes.turns:,} requests"
    if most == changes.system:
        return (
            f"The system message changes {often}, mostly at line {changes.line}. "
            "Move what varies, such as the time, into the user's message."
        )
    if most == changes.tools:
        return f"The tools change {often}. Offer the same ones to every request."
    return f"Earlier messages change {often}. They are being trimmed or summarised, or the client rewrites them."


def _is_often(calls: int, of: int) -> bool:
    return calls >= _LEAST_CALLS and calls >= _LEAST_SHARE * of


def _setting(listing: Listing, options: str) -> str:
    return f"tools:\n  {listing.name}: {{{options}}}"


def _caching(listing: Listing, counts: Counter[str]) -> Iterator[Advice]:
    repeats = counts["repeats"]
    if listing.might_be_cached and _is_often(repeats, counts["watched"]) and not counts["repeats_changed"]:
        why = (
            f"{repeats:,} of {counts['watched']:,} calls repeated a caller's earlier one, and got the same result. "
            f"They took {figures.duration(counts['repeats_us'] / 1e6)}."
        )
        if listing.side_effects:
            why += " Do this only if the tool changes nothing."
        yield Advice(f"{listing.name} is worth caching", why, _setting(listing, "cache: true"))


def _prefetching(listing: Listing, seen: Foreseen | None) -> Iterator[Advice]:
    if listing.prefetch or listing.why_not_ahead or not (seen and seen.sources):
        return
    if _is_often(seen.foreseen, seen.reads):
        sources = ", ".join(source or "the user's message" for source in seen.sources[:3])
        why = f"{seen.foreseen:,} of {seen.reads:,} calls could have been ready. Their arguments came from {sources}."
        yield Advice(f"{listing.name} is worth prefetching", why, _setting(listing, "cache: true, prefetch: true"))


def _wider_scope(listing: Listing, counts: Counter[str]) -> Iterator[Advice]:
    """The widest that would help, short of any in which two results have differed."""
    advice = None
    same = 0
    for scope in _SCOPES[_SCOPES.index(listing.cache_scope) + 1 :]:
        if counts[f"differs_in_{scope}"] or (listing.per_user and scope != "caller"):
            break
        same += counts[f"same_in_{scope}"]
        if counts[f"same_in_{scope}"] and _is_often(same, counts["misses"]):
            why = (
                f"{same:,} of {counts['misses']:,} misses fetched the very result that was held for "
                f"{_SHARED_WITH[scope]}. Widen the scope only if who asks never changes the answer."
            )
            advice = Advice(
                f"The scope of {listing.name} is too narrow", why, _setting(listing, f"cache_scope: {scope}")
            )
    if advice:
        yield advice


def _longer_ttl(listing: Listing, counts: Counter[str], usual_ttl: float) -> Iterator[Advice]:
    """Evidence is counted under the tool's own TTL, so that it is spent once that has been changed."""
    own = f"{listing.cache_ttl or 0:g}"
    same = counts[f"same_after_{own}"]
    ttl = listing.cache_ttl or usual_ttl
    if ttl and _is_often(same, counts["misses"]) and not counts[f"changed_after_{own}"]:
        why = (
            f"{same:,} of {counts['misses']:,} misses came after the entry's {ttl:g} s were up, "
            "and fetched the same result again."
        )
        yield Advice(
            f"The TTL of {listing.name} is too short", why, _setting(listing, f"cache_ttl: {max(4 * ttl, 60):.0f}")
        )


def _more_room(counts: Counter[str], limits: CacheBounds) -> Iterator[Advice]:
    evicted = counts["misses_evicted"]
    if _is_often(evicted, counts["misses"]) and limits["max_size"] and limits["max_bytes"]:
        why = f"{evicted:,} of {counts['misses']:,} misses were of results that there had been no room for."
        if counts["size"] >= 0.9 * limits["max_size"]:
            yield Advice("The cache is too small", why, f"cache: {{max_size: {4 * limits['max_size']}}}")
        elif counts["bytes"] >= limits["max_bytes"] / 2:
            yield Advice("The cache is too small", why, f"cache: {{max_bytes: {4 * limits['max_bytes']}}}")
