"""One reply of a model, whatever API it came by."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from gateway.core.calls import Call, mint_id
from gateway.core.messages import Message
from gateway.core.state import PROVIDER_STATE, ProviderState
from gateway.core.tokens import Usage

Delta = dict[str, Any]
"""A piece of a reply for the client: text, a refusal, reasoning or `tool_calls`, and perhaps `logprobs`."""

TEXT_FIELDS = ("content", "refusal", "reasoning_content", "reasoning")

_USEFUL_TO_CLIENTS = ("annotations", "images", "reasoning_details")
_BETWEEN_STEPS = "\n\n"


def kinds_of_text(deltas: Iterable[Delta]) -> Iterator[tuple[str, str]]:
    """Each piece of text, as `reasoning`, `content` or `refusal`."""
    for delta in deltas:
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            yield "reasoning", thought
        if content := delta.get("content"):
            yield "content", content
        if refusal := delta.get("refusal"):
            yield "refusal", refusal


def with_separator(text: str, before: str) -> str:
    """A step's first words, set apart from those of the step before."""
    return _BETWEEN_STEPS + text if before[-1:].strip() and text[:1].strip() else text


def without_separator(text: str, before: str) -> str:
    bare = text.removeprefix(_BETWEEN_STEPS)
    return bare if with_separator(bare, before) == text else text


def joined_texts(texts: list[str]) -> str:
    """Those of a turn's steps, as one reply has them."""
    if len(texts) == 1:
        return texts[0]
    texts = list(filter(None, texts))
    return "".join(map(with_separator, texts, ["", *texts]))


def moved_citation(citation: dict[str, Any], by: int) -> dict[str, Any]:
    """A `url_citation`, for a text that has this many more characters in front."""
    return citation | {name: (citation.get(name) or 0) + by for name in ("start_index", "end_index")}


class Reply:
    id: str | None = None
    model: str | None = None
    """As the provider names it."""
    usage: Usage | None = None
    finish_reason: str | None = None
    stop_sequence: str | None = None
    ignored: Sequence[str] = ()
    """The fields of its request that had to be changed or left out."""

    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = {}
        """The pieces of each of the `TEXT_FIELDS`."""
        self.extras: dict[str, Any] = {}
        """The message's other fields."""
        self.whole_calls: list[Call] = []

    @property
    def text(self) -> str:
        return "".join(self.texts.get("content", ()))

    @property
    def cut_short(self) -> str | None:
        """`length` or `content_filter`, where the model was stopped before it had finished."""
        return self.finish_reason if self.finish_reason in ("length", "content_filter") else None

    def calls_as_given(self) -> list[Call]:
        return self.whole_calls

    def calls(self, taken: set[str]) -> list[Call]:
        """Ids that are missing, or among `taken`, are replaced; `taken` gains the ids returned."""
        calls = []
        for given in self.calls_as_given():
            for call in given.unwrapped():
                if not call.id or call.id in taken:
                    call = replace(call, id=mint_id(), replaced_id=call.id)
                taken.add(call.id)
                calls.append(call)
        return calls

    def state(self) -> ProviderState | None:
        return None

    def message(self, calls: list[Call]) -> Message:
        """The reply as it is stored, and replayed to the provider that made it."""
        message: Message = {"role": "assistant", "content": None if calls else "", **self.extras}
        for name, pieces in self.texts.items():
            message[name] = "".join(pieces)
        if calls:
            message["tool_calls"] = [call.for_model() for call in calls]
        if state := self.state():
            message[PROVIDER_STATE] = msgspec.to_builtins(state)
        return message

    def public_extras(self, text_before: int = 0) -> dict[str, Any]:
        """The fields beside its text that a client has a use for. `text_before` is the length of earlier steps'."""
        if not self.extras:
            return {}
        extras = {name: self.extras[name] for name in _USEFUL_TO_CLIENTS if name in self.extras}
        if text_before > 0 and isinstance(notes := extras.get("annotations"), list):
            extras["annotations"] = [_moved_annotation(note, text_before) for note in notes]
        return extras


def _moved_annotation(note: Any, by: int) -> Any:
    match note:
        case {"url_citation": {"start_index": int(), "end_index": int()} as citation}:
            return note | {"url_citation": moved_citation(citation, by)}
    return note
