"""Passing on the calls of a client's tools while the model is still writing them.

A call that is held to its end can be mended, or asked for again, and needs no id of ours. So only a long or a slow one
goes out early. What goes out is never taken back: it is the model's own text, made strict on the way.
"""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from gateway.core.decoding import without_half_characters
from gateway.core.reply import Delta

LONGEST_HOLD_SECONDS = 0.25
_LONGEST_HELD = 256  # characters

_SOUND_NAME = re.compile(r"[\w-]+")
_MARK = re.compile(r'\\.|["{}\x00-\x1f]', re.DOTALL)
_ESCAPE = re.compile(r"\\u[dD][89abAB]..(?:\\u....|(?=[^\\]|\\[^u]))|\\u(?![dD][89abAB])....|\\[^u]|(\\)", re.DOTALL)
"""Its group is the start of one that is not whole yet. The two halves of a character count as one."""


class CallDraft(Struct):
    """A call as far as it has arrived."""

    id: str = ""
    name: str = ""
    pieces: list[str] = []


class _Arguments:
    """Lets one JSON object through, in pieces that end between escapes. Some providers send it again after its end."""

    def __init__(self) -> None:
        self.is_whole = False
        self._taken = 0
        self._held = ""
        self._depth = 0
        self._in_string = False

    def news_in(self, pieces: list[str]) -> str:
        text = self._held + "".join(pieces[self._taken :])
        self._taken = len(pieces)
        end = next((found.start() for found in _ESCAPE.finditer(text) if found[1]), len(text))
        self._held = text[end:]
        strict = self._made_strict(text[:end])
        return without_half_characters(strict.encode()).decode()

    def _made_strict(self, text: str) -> str:
        kept = []
        position = 0
        for found in _MARK.finditer(text):
            mark = found[0]
            if mark == '"':
                self._in_string = not self._in_string
            elif self._in_string and mark < " ":
                kept += [text[position : found.start()], f"\\u{ord(mark):04x}"]
                position = found.end()
            elif not self._in_string and mark in "{}":
                self._depth += 1 if mark == "{" else -1
                if not self._depth:
                    self.is_whole = True
                    return "".join([*kept, text[position : found.end()]])
        return "".join([*kept, text[position:]])


class GrowingCalls:
    """Calls go out in their order, and each only once the one before it is whole."""

    def __init__(
        self, is_theirs: Callable[[str], bool] | None = None, id_at: Callable[[int], str] | None = None
    ) -> None:
        """By default every tool is the client's, and each call keeps the provider's id."""
        self.is_released = False
        """Set once a call has been long, or slow."""
        self._is_theirs = is_theirs
        self._id_at = id_at
        self._ids: list[str] = []
        self._arguments: list[_Arguments] = []

    def news_in(self, drafts: list[CallDraft]) -> Delta | None:
        """In the words of Chat's stream."""
        theirs = self.theirs(drafts)
        if not self.is_released:
            self.is_released = any(sum(map(len, draft.pieces)) > _LONGEST_HELD for draft in theirs)
        if not self.is_released:
            return None
        fragments = []
        for index, draft in enumerate(theirs):
            if index == len(self._arguments):
                if not self._may_begin(draft, is_last=draft is drafts[-1]):
                    break
                fragments.append(self._opening(draft))
            arguments = self._arguments[index]
            if not arguments.is_whole and (text := arguments.news_in(draft.pieces)):
                fragments.append({"index": index, "function": {"arguments": text}})
            if not arguments.is_whole:
                break
        return {"tool_calls": fragments} if fragments else None

    def theirs(self, drafts: list[CallDraft]) -> list[CallDraft]:
        """Up to the first whose name is still to be mended, since nobody knows yet whose that is."""
        found = []
        for draft in drafts:
            if not _SOUND_NAME.fullmatch(draft.name):
                break
            if self._is_theirs is None or self._is_theirs(draft.name):
                found.append(draft)
        return found

    def _may_begin(self, draft: CallDraft, is_last: bool) -> bool:
        if not self._id_at and (not draft.id or draft.id in self._ids):
            return False
        text = "".join(draft.pieces[:8]).strip()
        if is_last and text in ("{", "{}"):  # some providers open every call so
            return False
        return text.startswith("{")

    def _opening(self, draft: CallDraft) -> dict[str, Any]:
        index = len(self._ids)
        self._ids.append(self._id_at(index) if self._id_at else draft.id)
        self._arguments.append(_Arguments())
        function = {"name": draft.name, "arguments": ""}
        return {"index": index, "id": self._ids[index], "type": "function", "function": function}


def rest_of(arguments: str, sent: str) -> str:
    """What the client still lacks of a finished call. Where the two differ, both were made strict, each in its way."""
    return arguments[len(sent) :] if arguments.startswith(sent) else ""
