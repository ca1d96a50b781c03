"""A `ToolLearner` keeps score of each pattern's guesses, and says which are worth making. There is no I/O here.

It remembers nothing of a conversation: each time, it is handed the latest sightings. So a conversation may move between
replicas, and nothing that is kept here is any user's. A guess is scored whether or not it is made, so a pattern that
has been dropped comes back if it begins to fit again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gateway.core.encoding import canonical
from gateway.prefetch.patterns import Guess, Guesser, Pattern, Vocabulary, covering, patterns_for
from gateway.prefetch.places import Sighting

WINDOW = 24
"""How many of a conversation's latest sightings are looked at."""
WORTHWHILE = 0.35
"""The least chance of being asked for at which a call is made."""
MOST_PATTERNS = 32
"""For one tool."""
_MOST_KINDS = 32
_DOUBT = 1.0  # for each place of a pattern
_LEANING = 2.0  # how many guesses' worth a kind takes from its pattern as a whole
_REST = "rest"
_EARLY = 0.45  # what a right guess is worth, if it could have waited to be one of the rest
_READINESS_STEP = 0.1
_RESTING_READS = 40
_FADING = 0.95  # what a kind's record keeps of its weight at each new guess


class Score(msgspec.Struct, array_like=True):
    guessed: float = 0.0
    used: float = 0.0


class TrackRecord(msgspec.Struct, array_like=True):
    """How a pattern's guesses have fared, by their kind."""

    doubt: float
    """The unused guesses that it starts with. One that joins more places may more easily fit by chance."""
    kinds: dict[str, Score] = {}

    @property
    def used(self) -> float:
        return sum(score.used for score in self.kinds.values())

    @property
    def rate(self) -> float:
        return self.used / (sum(score.guessed for score in self.kinds.values()) + self.doubt)

    def chance(self, kind: str) -> float:
        score = self.kinds.get(kind) or Score()
        leaning = _LEANING * self.doubt
        return (score.used + leaning * self.rate) / (score.guessed + leaning)

    def add_guess(self, kind: str) -> None:
        if kind not in self.kinds and len(self.kinds) >= _MOST_KINDS:
            del self.kinds[min(self.kinds, key=lambda each: self.kinds[each].guessed)]
        score = self.kinds.setdefault(kind, Score())
        score.guessed = score.guessed * _FADING + 1
        score.used *= _FADING

    def add_use(self, kind: str, worth: float) -> None:
        if kind not in self.kinds:
            self.add_guess(kind)
        self.kinds[kind].used += worth


class Forecast(NamedTuple):
    tool: str
    arguments: dict[str, Any]
    chance: float


class _Candidate(NamedTuple):
    pattern: Pattern
    guess: Guess
    chance: float


class ToolLearner:
    """What is known of the calls of one tool."""

    def __init__(self, name: str, known: Iterable[tuple[Pattern, TrackRecord]] = ()) -> None:
        self.name = name
        self.records = dict(known)
        self.cues = self._cues_of(self.records)
        """The sources whose sightings can lead to a guess."""
        self.reads = 0
        """The calls that it has been shown, repeats aside."""
        self.foreseen = 0
        """Those of them that it would have had ready."""
        self.has_changed = False
        self._readiness = 1.0
        """The share of right guesses whose results were still in the cache when they were asked for."""
        self._resting = 0
        """For how many more right guesses none is made."""
        self._schema: Mapping[str, Any] = {}
        self._vocabulary = Vocabulary({})

    def use_schema(self, schema: Mapping[str, Any]) -> None:
        if schema is not self._schema:
            self._schema = schema
            self._vocabulary = Vocabulary(schema)

    def foresee(self, sightings: Sequence[Sighting]) -> list[Forecast]:
        """The calls that the last sighting makes likely. Show each sighting once."""
        if sightings[-1].source not in self.cues:
            return []
        guesser = Guesser(sightings, self._vocabulary)
        likely = []
        for each in self._candidates(guesser, len(sightings) - 1, self._best_first()).values():
            self.records[each.pattern].add_guess(each.guess.kind)
            self.has_changed = True
            if each.chance >= WORTHWHILE and not self._resting:
                likely.append(Forecast(self.name, each.guess.arguments, each.chance))
        return likely

    def learn(self, arguments: dict[str, Any], before: Sequence[Sighting], *, was_ready: bool | None = True) -> None:
        """The tool was called, with success, after these sightings.

        `was_ready`: the cache had the result. None: it had not, but nor had the call been prefetched.
        """
        call = canonical(arguments)
        if call in self._made(before):
            return
        self.reads += 1
        self.has_changed = True
        hits = self._hits(call, Guesser(before, self._vocabulary), self._best_first())
        _credit(hits, self.records)
        if any(each.chance >= WORTHWHILE for each in hits):
            self.foreseen += 1
            self._note_readiness(was_ready)
            return
        guesser = Guesser(before, self._vocabulary)
        known = list(self.records)
        for pattern in patterns_for(arguments, before, self._vocabulary):
            if pattern not in self.records and self._try(pattern, call, guesser):
                wider = next(filter(None, (covering(pattern, other) for other in known)), None)
                if wider and wider not in self.records:
                    self._try(wider, call, guesser)

    def sources(self) -> list[str]:
        """Of the patterns that are in use, the best first."""
        sources = []
        for pattern, record in self._best_first().items():
            if any(record.chance(kind) >= WORTHWHILE for kind in record.kinds):
                sources += [place.source for place in pattern.places]
        return list(dict.fromkeys(sources))

    def _note_readiness(self, was_ready: bool | None) -> None:
        """Where writes keep ending the results before they are read, even a right guess is a wasted call."""
        if self._resting:
            self._resting -= 1
            return
        if was_ready is None:
            return
        self._readiness += _READINESS_STEP * (was_ready - self._readiness)
        if self._readiness < WORTHWHILE:
            self._resting = _RESTING_READS
            self._readiness = 0.5

    def _best_first(self) -> dict[Pattern, TrackRecord]:
        """So that where effort runs out, it is the worst that go without."""
        return dict(sorted(self.records.items(), key=lambda item: -item[1].used * item[1].rate))

    def _try(self, pattern: Pattern, call: bytes, guesser: Guesser) -> bool:
        """Keep a new pattern if it would have guessed this call, with the score that it would have by now."""
        record = TrackRecord(_DOUBT * len(pattern.places))
        alone = {pattern: record}
        hits = self._hits(call, guesser, alone)
        if not hits:
            return False
        for index in range(len(guesser.sightings)):
            for each in self._candidates(guesser, index, alone).values():
                record.add_guess(each.guess.kind)
        _credit(hits, alone)
        if len(self.records) >= MOST_PATTERNS:
            worst, _ = self._best_first().popitem()
            del self.records[worst]
        self.records[pattern] = record
        self.cues = self._cues_of(self.records)
        return True

    def _cues_of(self, patterns: Iterable[Pattern]) -> set[str]:
        """The tool's own calls are among them, for the rest of a batch."""
        cues = {place.source for pattern in patterns for place in pattern.places}
        if cues:
            cues.add(self.name)
        return cues

    def _hits(self, call: bytes, guesser: Guesser, records: dict[Pattern, TrackRecord]) -> list[_Candidate]:
        """Each time that this call was guessed, since it was last made."""
        hits = []
        cues = self._cues_of(records)
        for index, sighting in reversed(list(enumerate(guesser.sightings))):
            if sighting.source == self.name and sighting.call == call:
                break
            if sighting.source not in cues:
                continue
            if hit := self._candidates(guesser, index, records).get(call):
                hits.append(hit)
        return hits

    def _candidates(self, guesser: Guesser, index: int, records: dict[Pattern, TrackRecord]) -> dict[bytes, _Candidate]:
        """A call that several patterns guess counts only for the best, so the others are judged on what they add."""
        best: dict[bytes, _Candidate] = {}
        for pattern, record in records.items():
            for guess in guesser.guesses(pattern, index) or self._rest_of_batch(pattern, guesser, index):
                chance = record.chance(guess.kind)
                if guess.call not in best or chance > best[guess.call].chance:
                    best[guess.call] = _Candidate(pattern, guess, chance)
        if best:
            for call in self._made(guesser.sightings[: index + 1]):
                best.pop(call, None)
        return best

    def _rest_of_batch(self, pattern: Pattern, guesser: Guesser, index: int) -> list[Guess]:
        """A model that has asked for one item of a list often goes on to the others, so they are guessed again."""
        sighting = guesser.sightings[index]
        if sighting.source != self.name or guesser.is_spent:
            return []
        call = sighting.call
        for earlier in range(index - 1, -1, -1):
            batch = guesser.guesses(pattern, earlier)
            if any(guess.call == call for guess in batch):
                return [guess._replace(kind=_REST) for guess in batch]
        return []

    def _made(self, sightings: Sequence[Sighting]) -> Iterator[bytes]:
        """The calls whose results the model has, with no write since. The latest come first."""
        for sighting in reversed(sightings):
            if sighting.is_write:
                break
            if sighting.source == self.name:
                yield sighting.call


def _credit(hits: list[_Candidate], records: dict[Pattern, TrackRecord]) -> None:
    was_guessed_again = any(each.guess.kind == _REST for each in hits)
    for each in hits:
        is_early = was_guessed_again and each.guess.kind != _REST
        records[each.pattern].add_use(each.guess.kind, _EARLY if is_early else 1)
