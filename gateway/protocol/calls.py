"""Tool calls: gathering a stream's fragments into whole calls, and reading their arguments."""

import secrets
import string
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gateway.protocol.decoding import nests_deeper

_MAX_ARGUMENT_DEPTH = 128
_ID_ALPHABET = string.ascii_letters + string.digits


def mint_id(length: int = 9) -> str:
    """Nine letters and digits are the one shape of call id that both Mistral and OpenAI accept."""
    return "".join(secrets.choice(_ID_ALPHABET) for _ in range(length))


@dataclass(slots=True)
class Call:
    id: str
    name: str
    text: str
    """The arguments as the model wrote them."""
    arguments: dict[str, Any] | None
    """None where the text is not a JSON object. Such a call is never repaired, and never runs."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Keys that only the provider understands, such as a thought signature."""

    def wire(self) -> dict[str, Any]:
        """The call as it goes back to the model. Some servers fail on any transcript that holds broken arguments."""
        text = self.text if self.arguments is not None else "{}"
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": text}, **self.extras}


@dataclass(slots=True)
class _Draft:
    index: Any
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)


class CallCollector:
    """Providers disagree on what `index`, `id` and `name` mean in a fragment, so no one of them is trusted alone."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._by_index: dict[Any, _Draft] = {}
        self._by_id: dict[tuple[Any, str], _Draft] = {}

    def feed(self, fragment: dict[str, Any]) -> None:
        function = fragment.get("function") or {}
        index, call_id, name = fragment.get("index"), str(fragment.get("id") or ""), str(function.get("name") or "")
        text = function.get("arguments")
        if not isinstance(text, str):
            text = "" if text is None else msgspec.json.encode(text).decode()

        draft = self._by_id.get((index, call_id)) or self._by_index.get(index)
        if draft and call_id and (call_id, name) == (draft.id, draft.name) and _repeats(draft, text):
            text = ""  # the whole call, sent once more
        if draft is None or _opens_another(draft, index, call_id, name, text):
            draft = _Draft(index)
            self._drafts.append(draft)
        self._by_index[index] = self._by_index[None] = draft  # with no index, the last call goes on
        if call_id and not draft.id:
            draft.id = call_id
            self._by_id[index, call_id] = self._by_id[None, call_id] = draft
        if name != draft.name:
            draft.name += name
        if text:
            draft.pieces.append(text)
        merge(draft.extras, {k: v for k, v in fragment.items() if k not in ("index", "id", "type", "function")})

    def finish(self, taken: set[str]) -> list[Call]:
        """The whole calls. Ids that are missing, or among `taken`, are replaced; `taken` gains the ids returned."""
        calls = [call for draft in self._drafts if draft.name or draft.pieces for call in _expand(_call(draft))]
        for call in calls:
            if not call.id or call.id in taken:
                call.id = mint_id()
            taken.add(call.id)
        return calls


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
    return text.lstrip().startswith("{") and bool(draft.pieces) and _object("".join(draft.pieces)) is not None


def _repeats(draft: _Draft, text: str) -> bool:
    return text.startswith("{") and text == "".join(draft.pieces) and _object(text) is not None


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


def _decode(text: str) -> Any:
    try:
        return None if nests_deeper(text.encode(), _MAX_ARGUMENT_DEPTH) else msgspec.json.decode(text)
    except ValueError:
        return None


def _object(text: str) -> dict[str, Any] | None:
    return value if isinstance(value := _decode(text), dict) else None


def _call(draft: _Draft) -> Call:
    text = "".join(draft.pieces)
    if text.lstrip().startswith('"') and isinstance(inner := _decode(text), str):  # encoded twice
        text = inner
    if text.strip() in ("", "null"):
        text = "{}"
    return Call(draft.id, draft.name or "unnamed", text, _object(text), draft.extras)


def _expand(call: Call) -> list[Call]:
    """OpenAI's models sometimes leak the wrapper that they use for parallel calls."""
    uses = (call.arguments or {}).get("tool_uses") if call.name == "multi_tool_use.parallel" else None
    if not uses or not isinstance(uses, list) or not all(isinstance(use, dict) for use in uses):
        return [call]
    calls = []
    for use in uses:
        name = str(use.get("recipient_name") or "").removeprefix("functions.").removeprefix("tools.")
        calls.append(_call(_Draft(None, name=name, pieces=[msgspec.json.encode(use.get("parameters")).decode()])))
    calls[0].id, calls[0].extras = call.id, call.extras
    return calls
