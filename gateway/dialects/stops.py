"""Stop sequences, for an API or a model that has none."""

import re
from bisect import bisect_left

from gateway.core.reply import Delta


class StopCutter:
    """Ends a reply's text before the first of the sequences. What may be the start of one is held back."""

    def __init__(self, sequences: list[str]) -> None:
        self.matched: str | None = None
        self._sequences = sorted(sequences)
        self._longest = max(map(len, sequences))
        self._any = re.compile("|".join(map(re.escape, sorted(sequences, key=len))))
        self._passed: list[str] = []
        self._held = ""

    @property
    def text(self) -> str:
        return "".join(self._passed)

    def filter(self, delta: Delta) -> Delta:
        """What of it may go on. After a match, nothing may."""
        if self.matched is not None:
            return {}
        if "content" not in delta:
            return delta
        text = self._held + delta["content"]
        found = self._first_to_end(text)
        end = found.start() if found else self._start_of_a_possible_match(text)
        self._passed.append(text[:end])
        self._held = "" if found else text[end:]
        self.matched = found[0] if found else None
        kept = {name: value for name, value in delta.items() if name.startswith("reasoning") or not found}
        kept.pop("content", None)
        return kept | {"content": text[:end]} if end else kept

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _first_to_end(self, text: str) -> re.Match[str] | None:
        """The model would have stopped there, however its text was split."""
        found = self._any.search(text)
        while found and (inner := self._any.search(text, found.start() + 1, found.end() - 1)):
            found = inner
        return found

    def _start_of_a_possible_match(self, text: str) -> int:
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            end = text[start:]
            place = bisect_left(self._sequences, end)
            if place < len(self._sequences) and self._sequences[place].startswith(end):
                return start
        return len(text)
