"""Gathering a stream's fragments into whole calls."""

from typing import Any

from gateway.core.calls import Call, read_arguments
from gateway.core.encoding import json_text
from gateway.dialects.growing import CallDraft

_CALL_KEYS = {"index", "id", "type", "function"}
_FUNCTION_KEYS = {"name", "arguments"}


class _Draft(CallDraft):
    extras: dict[str, Any] = {}
    named_again: bool = False
    """The latest fragment had the name and no arguments. What follows shows whether it began another call."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def complete(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith("}") and read_arguments(self.text) is not None

    def append(self, text: str) -> None:
        """Some providers open or close a call with `{}`, or end it by sending all its arguments once more."""
        if text.startswith("{") and self.complete:
            if text in ("{}", self.text):
                return
            if self.text == "{}":
                self.pieces.clear()
        self.pieces.append(text)


class CallCollector:
    """Providers disagree on what `index`, `id` and `name` mean in a fragment, so no one of them is trusted alone."""

    def __init__(self, growing: list[CallDraft]) -> None:
        """`growing` gains each call as it begins."""
        self._growing = growing
        self._drafts: list[_Draft] = []
        self._by_index: dict[Any, _Draft] = {}
        self._by_id: dict[tuple[Any, str], _Draft] = {}

    def feed(self, fragment: dict[str, Any]) -> None:
        function = fragment.get("function") or {}
        index = fragment.get("index")
        call_id = str(fragment.get("id") or "")
        name = str(function.get("name") or "")
        text = function.get("arguments")
        if not isinstance(text, str):
            text = "" if text is None else json_text(text)

        draft = self._by_index.get(index)
        if draft is None or call_id or name or draft.named_again:
            draft = self._by_index[index] = self._draft_for(index, call_id, name, text)
        self._by_index[None] = draft  # with no index, the last call goes on
        if text:
            draft.append(text)
        if not (fragment.keys() <= _CALL_KEYS and function.keys() <= _FUNCTION_KEYS):
            merge(draft.extras, {key: value for key, value in fragment.items() if key not in _CALL_KEYS})
            if inner := {key: value for key, value in function.items() if key not in _FUNCTION_KEYS and value}:
                merge(draft.extras, {"function": inner})

    def _draft_for(self, index: Any, call_id: str, name: str, text: str) -> _Draft:
        """For a fragment that may begin a call."""
        draft = self._by_id.get((index, call_id)) or self._by_index.get(index)
        if draft and draft.named_again:
            name = name or draft.name
        if draft is None or _opens_another(draft, index, call_id, name, text):
            draft = _Draft()
            self._drafts.append(draft)
            self._growing.append(draft)
        if call_id and not draft.id:
            draft.id = call_id
            self._by_id[index, call_id] = self._by_id[None, call_id] = draft
        if name != draft.name:
            draft.name += name
        draft.named_again = bool(name and draft.pieces and not text)
        return draft

    def finish(self) -> list[Call]:
        return [Call.read(draft.id, draft.name, draft.text, draft.extras) for draft in _rejoined(self._drafts)]


def _opens_another(draft: _Draft, index: Any, call_id: str, name: str, text: str) -> bool:
    new_id = bool(call_id and draft.id and call_id != draft.id)
    if not name:
        return new_id and index is None
    if not draft.name:
        return False
    if new_id:
        return True
    if name != draft.name:  # before any arguments, under one index, it is the rest of the name
        return bool(draft.pieces) or index is None
    if not (text.lstrip().startswith("{") and draft.complete):
        return False
    return not call_id or text != draft.text  # with its id, it is the whole call once more


def _rejoined(drafts: list[_Draft]) -> list[_Draft]:
    """Some providers change the index, or the id, within a call. What never got a name is the rest of the last call."""
    whole: list[_Draft] = []
    for draft in drafts:
        if whole and not draft.name and not (draft.pieces and whole[-1].complete):
            whole[-1].pieces += draft.pieces
            merge(whole[-1].extras, draft.extras)
        elif draft.name or draft.pieces:
            whole.append(_Draft(draft.id, draft.name, list(draft.pieces), draft.extras))
    return whole


def merge(into: dict[str, Any], fields: dict[str, Any]) -> None:
    """Add fields that came in a later fragment. Objects merge, lists grow, and nulls are left out."""
    for name, value in fields.items():
        held = into.get(name)
        if isinstance(value, dict) and isinstance(held, dict):
            merge(held, value)
        elif isinstance(value, list) and isinstance(held, list):
            held.extend(item for item in value if item not in held)
        elif value not in (None, "", []):
            into[name] = value
