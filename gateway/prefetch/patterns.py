"""A `Pattern` says where each argument of a tool comes from. It is found from one call, and then foresees others."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any, Literal, NamedTuple

import msgspec

from gateway.core.encoding import canonical
from gateway.prefetch.places import Occurrence, Sighting, ValuePlace, text_of_value, variety_of, widened

MOST_GUESSES = 16
"""Of one pattern, for one sighting."""
_MOST_ARGUMENTS = 8
_MOST_PLACES = 3  # that are tried for one argument
_MOST_NEW = 4  # patterns from one call
_RANKS = 8
_MOST_EFFORT = 10_000  # values looked at, which take some milliseconds
_MOST_SEARCHED = 4000  # values among which one argument is looked for
_MOST_SCHEMA_PARTS = 2000


class Binding(msgspec.Struct, frozen=True, array_like=True):
    argument: tuple[str, ...]
    """Its name, after those of the objects around it. All of them are in the tool's schema."""
    place: ValuePlace | None
    form: Literal["str", "int", "choice"]
    """`choice` has no place: it is one of the constants that the schema lists."""
    is_list: bool = False
    """It takes all the values at the place at once."""
    choice: int = 0


class Pattern(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    bindings: tuple[Binding, ...]

    @property
    def places(self) -> list[ValuePlace]:
        return [each.place for each in self.bindings if each.place]


class Guess(NamedTuple):
    arguments: dict[str, Any]
    call: bytes
    """The arguments, to compare."""
    kind: str
    """A pattern's guesses are judged by kind: the variety of the word, or else the rank among the others."""


class Vocabulary:
    """The names and the constants of a tool's schema. They are the tool's own words, so a pattern may refer to them."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._choices: dict[str, list[Any]] = {}
        for part in _parts_of(schema):
            properties = part.get("properties")
            for name, form in properties.items() if isinstance(properties, Mapping) else ():
                self._choices.setdefault(name, [True, False, None]).extend(_constants_in(form, schema))

    def __contains__(self, name: str) -> bool:
        return name in self._choices

    def choices(self, name: str) -> list[Any]:
        return self._choices.get(name, [])


class Guesser:
    """Works guesses out for one look at a conversation, each once. It is on the event loop, so its effort is bounded:
    past that, patterns guess nothing."""

    def __init__(self, sightings: Sequence[Sighting], vocabulary: Vocabulary) -> None:
        self.sightings = sightings
        self._vocabulary = vocabulary
        self._known: dict[tuple[Pattern, int], list[Guess]] = {}
        self._effort = 0

    @property
    def is_spent(self) -> bool:
        return self._effort > _MOST_EFFORT

    def guesses(self, pattern: Pattern, index: int) -> list[Guess]:
        """The calls that this sighting suggests. What it lacks comes from the latest before it that has it."""
        if (pattern, index) not in self._known:
            self._known[pattern, index] = self._work_out(pattern, index)
        return self._known[pattern, index]

    def _work_out(self, pattern: Pattern, index: int) -> list[Guess]:
        if self.is_spent or not any(self._at(place, index) for place in pattern.places):
            return []
        rows: list[list[tuple[Binding, Occurrence]]] = [[]]
        fixed: list[tuple[Binding, Any]] = []
        for binding in pattern.bindings:
            if binding.place is None:
                choices = self._vocabulary.choices(binding.argument[-1])
                if binding.choice >= len(choices):  # the schema has changed
                    return []
                fixed.append((binding, choices[binding.choice]))
                continue
            found = self._latest(binding, index)
            if not found:
                return []
            if binding.is_list:
                fixed.append((binding, [_value(binding, each) for each in found]))
            else:
                self._effort += len(rows) * len(found)
                longer = ([*row, (binding, each)] for row in rows for each in found if _belongs(row, binding, each))
                rows = list(islice(longer, MOST_GUESSES))
        self._effort += 4 * len(rows)
        return [_guess(row, fixed, rank) for rank, row in enumerate(rows)]

    def _latest(self, binding: Binding, index: int) -> list[Occurrence]:
        assert binding.place
        for earlier in range(index, -1, -1):
            found = self._at(binding.place, earlier)
            if binding.form == "int":
                found = [each for each in found if each.text.removeprefix("-").isdecimal()]
            if found:
                return found
        return []

    def _at(self, place: ValuePlace, index: int) -> list[Occurrence]:
        sighting = self.sightings[index]
        before = sighting.effort
        found = sighting.at(place)
        self._effort += sighting.effort - before
        return found


def patterns_for(arguments: dict[str, Any], sightings: Sequence[Sighting], vocabulary: Vocabulary) -> list[Pattern]:
    """Those that might explain a call by what came before it. The ones with the fewest sources come first."""
    leaves = list(islice(_leaves(arguments, ()), _MOST_ARGUMENTS + 1))
    if len(leaves) > _MOST_ARGUMENTS or not all(name in vocabulary for path, _ in leaves for name in path):
        return []
    options = [_bindings_for(path, value, sightings, vocabulary) for path, value in leaves]
    found = [Pattern(bindings) for bindings in islice(product(*options), 100)]
    found = [pattern for pattern in found if pattern.places]
    found.sort(key=lambda pattern: len({(place.source, place.path[:-1]) for place in pattern.places}))
    return found[:_MOST_NEW]


def covering(one: Pattern, other: Pattern) -> Pattern | None:
    """The pattern that covers both, if they differ only in the keys on the way to their values."""
    if len(one.bindings) != len(other.bindings):
        return None
    bindings = []
    for binding, other_binding in zip(one.bindings, other.bindings, strict=True):
        place = binding.place
        if place and other_binding.place:
            place = widened(place, other_binding.place)
        wider = msgspec.structs.replace(binding, place=place)
        if (binding.place and not place) or wider != msgspec.structs.replace(other_binding, place=place):
            return None
        bindings.append(wider)
    return Pattern(tuple(bindings))


def _belongs(row: list[tuple[Binding, Occurrence]], binding: Binding, found: Occurrence) -> bool:
    """Two fields of a list's items come from the same item, and two words of a text are not the same word."""
    place = binding.place
    assert place
    for other_binding, other in row:
        other_place = other_binding.place
        assert other_place
        if place == other_place:
            if found == other:
                return False
        elif place.source == other_place.source:
            for depth, (step, other_step) in enumerate(zip(place.path, other_place.path, strict=False)):
                if step != other_step:
                    break
                if isinstance(step, str) and found.trail[depth] != other.trail[depth]:
                    return False
    return True


def _guess(row: list[tuple[Binding, Occurrence]], fixed: list[tuple[Binding, Any]], rank: int) -> Guess:
    arguments: dict[str, Any] = {}
    for binding, value in fixed + [(binding, _value(binding, found)) for binding, found in row]:
        holder = arguments
        for name in binding.argument[:-1]:
            holder = holder.setdefault(name, {})
        holder[binding.argument[-1]] = value
    match row:
        case [(Binding(place=ValuePlace(shape=str())), word)]:
            return Guess(arguments, canonical(arguments), variety_of(word.text))
    return Guess(arguments, canonical(arguments), str(min(rank, _RANKS)))


def _value(binding: Binding, found: Occurrence) -> Any:
    return int(found.text) if binding.form == "int" else found.text


def _leaves(arguments: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name in sorted(arguments):
        value = arguments[name]
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _bindings_for(
    argument: tuple[str, ...], value: Any, sightings: Sequence[Sighting], vocabulary: Vocabulary
) -> list[Binding]:
    bindings = []
    for index, choice in enumerate(vocabulary.choices(argument[-1])):
        if type(choice) is type(value) and choice == value:
            bindings.append(Binding(argument, None, "choice", choice=index))
            break
    is_list = isinstance(value, list) and bool(value)
    first = value[0] if is_list else value
    text = text_of_value(first)
    if text:
        form: Literal["str", "int"] = "int" if isinstance(first, int) else "str"
        places: dict[ValuePlace, None] = {}
        searched = 0
        for sighting in reversed(sightings):
            places |= dict.fromkeys(sighting.places_of(text))
            searched += len(sighting.values)
            if len(places) >= _MOST_PLACES or searched >= _MOST_SEARCHED:
                break
        bindings += [Binding(argument, place, form, is_list) for place in islice(places, _MOST_PLACES)]
    return bindings


def _parts_of(schema: Any) -> Iterator[Mapping[str, Any]]:
    waiting = [schema]
    for part in islice(waiting, _MOST_SCHEMA_PARTS):
        if isinstance(part, Mapping):
            yield part
            waiting += part.values()
        elif isinstance(part, list):
            waiting += part


def _constants_in(form: Any, root: Mapping[str, Any]) -> list[Any]:
    parts = list(_parts_of(form))
    definitions = root.get("$defs") or {}
    for reference in [part["$ref"] for part in parts if isinstance(part.get("$ref"), str)]:
        parts += _parts_of(definitions.get(reference.rpartition("/")[2]))
    constants = []
    for part in parts:
        constants += [part[keyword] for keyword in ("default", "const") if keyword in part]
        if isinstance(part.get("enum"), list):
            constants += part["enum"]
    return constants
