"""Ranking tools for a query: BM25F over their names, descriptions and parameters, with the knowledge base's terms."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from gateway.common.words import HUMP
from gateway.executor.registry import Listing
from retrieval import bm25
from retrieval.terms import terms

_FIELD_WEIGHTS = (2, 1, 1)  # of the name, the description and the parameters
_K1 = 2.0  # above that of passages, since an occurrence in a name counts twice
_BEGINNING = 4


class ToolIndex:
    def __init__(self, listings: list[Listing]) -> None:
        self.listings = listings
        self._positions = {each.name: position for position, each in enumerate(listings)}
        self._scores: dict[str, dict[int, float]] = {}
        """For each term, what it adds to the score of each tool that has it."""
        for term, counts in _weighted_counts(listings).items():
            rarity = bm25.rarity(len(counts), len(listings))
            self._scores[term] = {position: rarity * bm25.weight(count, _K1) for position, count in counts.items()}

    def ranked(self, query: str) -> Iterator[Listing]:
        """The tools that share a term with the query, best first. One that it names exactly leads."""
        totals: defaultdict[int, float] = defaultdict(float)
        for term in dict.fromkeys(_terms(query)):
            for position, score in self._scores.get(term, {}).items():
                totals[position] += score
        for word in re.findall(r"[\w-]+", query):
            is_plain_word = word.isalpha() and word[1:].islower()  # "search" in a sentence is not meant as a name
            if word in self._positions and (word == query.strip() or not is_plain_word):
                totals[self._positions[word]] = math.inf
        return (self.listings[position] for position in sorted(totals, key=totals.__getitem__, reverse=True))


def _weighted_counts(listings: list[Listing]) -> dict[str, dict[int, float]]:
    """How often each term is in each tool. It counts for less in a field that is longer than most."""
    tools = [(each.name, each.tool.description, " ".join(_texts_in(dict(each.tool.parameters)))) for each in listings]
    counts: defaultdict[str, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    for field, weight in enumerate(_FIELD_WEIGHTS):
        texts = [Counter(_terms(tool[field])) for tool in tools]
        mean_length = sum(text.total() for text in texts) / max(len(texts), 1) or 1
        for position, text in enumerate(texts):
            worth = weight * bm25.worth(text.total(), mean_length)
            for term, times in text.items():
                counts[term][position] += worth * times
    return dict(counts)


def _terms(text: str) -> list[str]:
    """`YouTube` is both one word and two. A word's beginning is a term too, so that "repo" finds "repository"."""
    words = [text]
    for word in re.findall("[A-Za-z0-9]+", text):
        parts = HUMP.split(word)
        if len(parts) > 1:
            words += parts
        if len(parts) > 2:
            words += map("".join, pairwise(parts))
    stems = terms(" ".join(words))
    return stems + [f"{stem[:_BEGINNING]}*" for stem in stems if len(stem) >= _BEGINNING]


def _texts_in(schema: Any) -> Iterator[str]:
    """The names, descriptions and listed values of the parameters, at any depth."""
    if isinstance(schema, list | tuple):
        for each in schema:
            yield from _texts_in(each)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, dict):
                yield from value
                yield from _texts_in(list(value.values()))
            elif keyword == "description" and isinstance(value, str):
                yield value
            elif keyword == "enum" and isinstance(value, list | tuple):
                yield from (each for each in value if isinstance(each, str))
            else:
                yield from _texts_in(value)
