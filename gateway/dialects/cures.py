"""A provider's refusal often says what it would accept. A cure is that change to the request."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gateway.errors import UpstreamError

Body = dict[str, Any]

_READ_OF_A_REFUSAL = 20_000  # bytes. Some providers quote the whole request.


@dataclass(frozen=True)
class Cure:
    name: str
    """What it does, as the log says it. Two cures of one name are the same."""
    apply: Callable[[Body], Body]
    """Returns the changed body, and leaves the given one as it is."""
    lasting: bool = True
    """The model will always need it. Otherwise the fault was this conversation's."""
    on_history: bool = False
    """It changes only the messages, so it also suits a session in standard mode."""
    on_relay: bool = False
    """It changes nothing that the client asked for, so it suits any request."""
    field: str | None = None
    """What the client asked for, and now does not get."""
    drops_reasoning: bool = False
    is_last_resort: bool = False
    """The answers get worse, so another API is tried first, and the operator is warned."""
    is_for: Callable[[Body], bool] | None = None
    """Picks the requests that need it, by their bodies before any cure. Without it, all do."""


@dataclass(frozen=True)
class Remedy:
    """The words of a refusal, and its cure. A function makes the cure from the words that matched."""

    refusal: str
    cure: Cure | Callable[[re.Match[str]], Cure]


def cures_for(error: UpstreamError, remedies: Iterable[Remedy]) -> Iterator[Cure]:
    if error.status in (401, 402, 403, 429) or error.code == "tool_use_failed":  # the last quotes the model
        return
    said = f"{error.code} {error.message} {(error.body or b'')[:_READ_OF_A_REFUSAL].decode(errors='replace')}"
    for remedy in remedies:
        for found in re.finditer(remedy.refusal, said, re.IGNORECASE):
            yield remedy.cure if isinstance(remedy.cure, Cure) else remedy.cure(found)


def without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
