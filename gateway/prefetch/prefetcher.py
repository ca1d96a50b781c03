"""The `Prefetcher` watches conversations, and makes the calls that their patterns foresee."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from cachetools import FIFOCache

from gateway.common.tasks import Background
from gateway.core.calls import Call, mint_id
from gateway.core.encoding import canonical
from gateway.errors import GatewayError, UnavailableError
from gateway.executor import CallReport, CallSite, Listing, ToolExecutor
from gateway.executor.calls import CodeSite, DirectSite
from gateway.executor.registry import Tools
from gateway.prefetch.learner import Forecast, ToolLearner, TrackRecord
from gateway.prefetch.pacing import Pacer
from gateway.prefetch.patterns import MOST_GUESSES, Pattern
from gateway.prefetch.places import USER, Sighting
from gateway.prefetch.sightings import ENTRIES, sightings_of, with_results
from gateway.records.activities import current_request
from gateway.session import Entry
from gateway.store import Change
from gateway.tools.source import BUILT_IN, Source
from gateway.toolspec import ToolError

log = logging.getLogger("toolway")

SAVE_SECONDS = 5
_OWNER = "prefetch"
_PREFIX = "patterns:1:"  # with the format's version; the tool's name follows
_KEPT_SECONDS = 90 * 86400
_MOST_TOOLS = 256
_TRIAL_CALLS = 200
_MOST_REMEMBERED = 10_000
_KNOWN = msgspec.json.Decoder(list[tuple[Pattern, TrackRecord]])


class Foreseen(NamedTuple):
    reads: int
    """The tool's calls that this process has watched, repeats aside."""
    foreseen: int
    """Those that prefetching had ready, or would have had."""
    sources: list[str]
    """The tools that its arguments come from. An empty name stands for the user's message."""


class AheadSite(CallSite):
    """The same caller and conversation as another site, with nobody to tell or to ask."""

    def __init__(self, site: CallSite, messages: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(site.policy, site.format, site.page_size, messages, site.history, dict(site.untrusted))
        self.open_step = site.open_step
        self.chain = site.chain
        self.is_ahead = True

    async def starting(self, call_id: str, *, is_repeatable: bool) -> None:
        raise ToolError("A prefetched call may neither have a side effect nor call another tool.")


def _hash_of(site: CallSite, tool: str, arguments: dict[str, Any]) -> int:
    return hash((site.policy.owner, tool, canonical(arguments)))


class Prefetcher:
    """A cached tool without `prefetch` is on trial for its first calls: it is learnt about, only to advise on it."""

    def __init__(self, executor: ToolExecutor, background: Background) -> None:
        self.executor = executor
        self._background = background
        self._tasks: set[asyncio.Task[None]] = set()
        self._learners: dict[str, ToolLearner] = {}
        self._watched: set[str] = set()
        """The tools that are prefetched or on trial. While there are none, a conversation costs nothing here."""
        self._tried: Counter[str] = Counter()
        self._to_save: set[str] = set()
        self._pacers: dict[Source, Pacer] = {}
        self._made: FIFOCache[int, bool] = FIFOCache(_MOST_REMEMBERED)
        """Hashes of the latest prefetches. They tell a result that did not last from a call that was never made."""

    # What it is told

    def turn_began(self, site: CallSite) -> None:
        if self._watched and site.history and site.history[-1].role == "user" and self._is_a_cue(USER):
            self._begin(self._after_message(site, site.history[-ENTRIES:]))

    def call_ended(self, site: CallSite, listing: Listing, report: CallReport) -> None:
        if (pacer := self._pacers.get(listing.source)) and not report.metadata.cached:
            pacer.note(listing.name, report.result.error)
        if site.is_ahead or isinstance(site, CodeSite):
            return
        if not listing.why_not_ahead:
            self._count_read(listing)
        if not self._watched:
            return
        if listing.name not in self._watched and not self._is_a_cue(listing.name):
            return
        entry = Entry(kind="call", call=report.record())
        if not isinstance(site, DirectSite):
            self._begin(self._after_call(site, site.history[-ENTRIES:], entry))
        elif site.policy.session:
            self._begin(self._after_direct_call(site, site.policy.session.record.last_entry, entry))

    def start(self, site: CallSite, listing: Listing, arguments: dict[str, Any], messages: Sequence[Any]) -> None:
        """Make a call into the cache, unless its caller or its source would not have it."""
        if listing.why_not_ahead or site.wants_confirmation(listing.name):
            return
        if site.policy.reads_afresh or not site.policy.allows(listing.name):
            return
        ahead = AheadSite(site, messages)
        call = Call(mint_id(), listing.name, "", arguments)

        async def prefetch() -> None:
            current_request.set(None)  # nobody waits for this, so it must not lengthen the request that led to it
            self._made[_hash_of(site, listing.name, arguments)] = True
            with suppress(GatewayError):  # the call that is asked for will report it
                await self.executor.execute(ahead, call)

        self._begin(self._pacer(listing.source).run(listing.name, prefetch))

    def advice(self) -> dict[str, Foreseen]:
        return {name: Foreseen(each.reads, each.foreseen, each.sources()) for name, each in self._learners.items()}

    async def settle(self) -> None:
        """Wait until no guess is being worked out, and no prefetch is under way."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._background.start(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Learning and guessing

    def _is_a_cue(self, source: str) -> bool:
        """Whether any guess could come of a sighting from this source."""
        return any(source in self._learners[name].cues for name in self._watched)

    def _count_read(self, listing: Listing) -> None:
        name = listing.name
        if not listing.prefetch and (listing.source is BUILT_IN or self._tried[name] >= _TRIAL_CALLS):
            self._watched.discard(name)
            return
        if name not in self._learners:
            if len(self._learners) >= _MOST_TOOLS and not self._make_room(listing):
                return
            self._learners[name] = ToolLearner(name)
        self._watched.add(name)
        self._pacer(listing.source)
        if not listing.prefetch:
            self._tried[name] += 1

    def _make_room(self, listing: Listing) -> bool:
        """A tool that is prefetched takes the place of one that was only tried."""
        if not (listing.prefetch and self._tried):
            return False
        name, _ = self._tried.popitem()
        del self._learners[name]
        self._watched.discard(name)
        return True

    async def _after_message(self, site: CallSite, entries: Sequence[Entry]) -> None:
        tools = self.executor.tools_of(site.policy)
        self._guess(site, sightings_of(entries, tools), tools)

    async def _after_direct_call(self, site: CallSite, last_entry: int, entry: Entry) -> None:
        """The call is on the session's tape already, at or before `last_entry`."""
        assert site.policy.session
        assert entry.call
        after = max(last_entry - ENTRIES, 0)
        with suppress(GatewayError):
            taped = await site.policy.session.reader.timeline(after, last_entry - after)
            before = [each for each in taped if not (each.call and each.call.call_id == entry.call.call_id)]
            await self._after_call(site, before, entry)

    async def _after_call(self, site: CallSite, before: Sequence[Entry], entry: Entry) -> None:
        assert entry.call
        name = entry.call.tool_name
        is_lesson = entry.call.success and name in self._watched
        tape = site.chain or site.policy.session
        if is_lesson and tape:
            with suppress(GatewayError):
                before = await with_results(before, tape)
        tools = self.executor.tools_of(site.policy)
        listing = tools.get(name)
        if listing is None:
            return
        sightings = sightings_of([*before, entry], tools)
        if is_lesson and (learner := self._learners.get(name)):
            learner.use_schema(listing.tool.parameters)
            arguments = sightings[-1].arguments
            was_made = self._made.pop(_hash_of(site, name, arguments), False)
            was_ready: bool | None = entry.call.cached or not listing.prefetch or site.policy.reads_afresh
            if not (was_ready or was_made):
                was_ready = None
            learner.learn(arguments, sightings[:-1], was_ready=was_ready)
        self._guess(site, sightings, tools)

    def _guess(self, site: CallSite, sightings: list[Sighting], tools: Tools) -> None:
        if not sightings:
            return
        likely: list[tuple[Forecast, Listing]] = []
        for name in self._watched:
            listing = tools.get(name)
            if listing is None or not site.policy.allows(name):
                continue
            learner = self._learners[name]
            learner.use_schema(listing.tool.parameters)
            forecasts = learner.foresee(sightings)
            if listing.prefetch:
                likely += [(each, listing) for each in forecasts]
                if learner.has_changed:
                    self._to_save.add(name)
        likely.sort(key=lambda each: -each[0].chance)
        for forecast, listing in likely[:MOST_GUESSES]:
            self.start(site, listing, forecast.arguments, site.messages)

    def _pacer(self, source: Source) -> Pacer:
        if source not in self._pacers:
            self._pacers[source] = Pacer(self.executor.limits.prefetches_per_source)
        return self._pacers[source]

    # Over a restart

    async def load(self) -> None:
        """Replicas learn apart, and each starts from what any of them saved last."""
        with suppress(UnavailableError):
            async for record in self.executor.store.records(_OWNER, _PREFIX):
                name = record.name.removeprefix(_PREFIX)
                listing = self.executor.registry.get(name)
                if len(self._learners) >= _MOST_TOOLS or (listing and not listing.prefetch):
                    continue
                try:
                    self._learners[name] = ToolLearner(name, _KNOWN.decode(record.value))
                except msgspec.DecodeError:
                    log.warning("What was learnt for prefetching %s cannot be read, and will be learnt again.", name)
                else:
                    self._watched.add(name)

    async def save(self) -> None:
        learners = [self._learners[name] for name in self._to_save if name in self._learners]
        self._to_save = set()
        if not learners:
            return
        change = Change(_OWNER)
        for learner in learners:
            learner.has_changed = False
            known = msgspec.json.encode(list(learner.records.items()))
            change.put(_PREFIX + learner.name, known, expires=time.time() + _KEPT_SECONDS)
        try:
            await self.executor.store.commit(change)
        except UnavailableError:
            self._to_save.update(learner.name for learner in learners)
