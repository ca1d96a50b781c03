"""Where an agent's prompts first differ from those before them, which is where a provider's cache stops helping.

Only hashes are kept. Each process compares the prompts that it sends, and adds to counts that all of them share.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from cachetools import LRUCache
from msgspec import Raw

from gateway.cache.store import Counts

_SUBJECT = "agent:"
"""Before an agent's name in the counts. No tool's name has a colon."""
_MOST_REMEMBERED = 10_000
_MOST_LINES = 500

Message = Mapping[str, Any]


class PromptChanges(NamedTuple):
    """Of the turns of one agent, how many first differed in each part."""

    agent: str
    tools: int
    system: int
    history: int
    nowhere: int
    """They only added to an earlier prompt."""
    line: int | None
    """Of the system message: the one at which it most often differed."""

    @property
    def turns(self) -> int:
        return self.tools + self.system + self.history + self.nowhere


class PromptWatch:
    def __init__(self, count: Callable[[str, Mapping[str, int]], None]) -> None:
        self._count = count
        self._beginnings: LRUCache[int, None] = LRUCache(_MOST_REMEMBERED)
        """A provider keeps many, so to go back and forth among a few is no change."""
        self._histories: LRUCache[int, tuple[int, int]] = LRUCache(_MOST_REMEMBERED)
        """By conversation: how many messages it last had, and their hash."""
        self._lines: dict[str, list[int]] = {}
        """By agent: of its latest new system message."""

    def note(self, agent: str, conversation: object, tools: Iterable[Raw], messages: Sequence[Message]) -> None:
        """The first prompt of a turn."""
        system = list(map(_text, takewhile(_is_system, messages)))
        of_tools = hash((agent, b"".join(map(memoryview, tools))))
        has_new_tools = self._is_new(of_tools)
        has_new_system = self._is_new(hash((of_tools, *system)))
        is_rewritten = self._is_rewritten(hash((agent, conversation)), messages[len(system) :])
        is_first = agent not in self._lines
        line = self._first_new_line(agent, system) if has_new_system else 0
        if is_first:
            return
        if has_new_tools:
            amounts = {"tools": 1}
        elif has_new_system:
            amounts = {"system": 1, f"line_{line}": 1}
        else:
            amounts = {"history" if is_rewritten else "nowhere": 1}
        self._count(_SUBJECT + agent, amounts)

    def _is_new(self, beginning: int) -> bool:
        is_new = beginning not in self._beginnings
        self._beginnings[beginning] = None
        return is_new

    def _is_rewritten(self, conversation: int, messages: Sequence[Message]) -> bool:
        """The last message is left out, since a client may send another in its place."""
        texts = tuple(map(_text, messages[:-1]))
        before = self._histories.get(conversation)
        self._histories[conversation] = (len(texts), hash(texts))
        if not (texts and before):
            return False
        length, earlier = before
        return hash(texts[:length]) != earlier

    def _first_new_line(self, agent: str, system: list[str]) -> int:
        lines = [hash(line) for line in "\n".join(system).split("\n", _MOST_LINES)]
        earlier = self._lines.get(agent, [])
        self._lines[agent] = lines
        same = takewhile(lambda pair: pair[0] == pair[1], zip(lines, earlier, strict=False))
        return len(list(same)) + 1


def changes_in(counts: Counts) -> list[PromptChanges]:
    found = []
    for subject in sorted(counts):
        if subject.startswith(_SUBJECT):
            of_agent = counts[subject]
            lines = Counter({int(name[5:]): times for name, times in of_agent.items() if name.startswith("line_")})
            line = lines.most_common(1)[0][0] if lines else None
            parts = (of_agent["tools"], of_agent["system"], of_agent["history"], of_agent["nowhere"])
            found.append(PromptChanges(subject.removeprefix(_SUBJECT), *parts, line))
    return found


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _text(message: Message) -> str:
    """Images and files are left out, since they are large."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return ""
