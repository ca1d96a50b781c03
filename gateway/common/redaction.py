"""Keeping the gateway's credentials out of errors, logs and tool results."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from gateway.core.encoding import json_text

_MASK = "[redacted]"
SHORTEST = 8  # below this it is a placeholder such as "none" or "ollama", and masking it would garble ordinary text
_SURE_WORD = r"token|secrets?|passw(or)?ds?|passphrase|credentials?|auth(orization)?|cookies?"
_SECRET_WORD = rf"{_SURE_WORD}|key|sig(nature)?|(?<![a-z])pat(?![a-z])"
_KIND_OF_KEY = r"api|secret|access|private|auth|signing|encryption|master|subscription|license|ssh"
_SECRET_ARGUMENT = re.compile(rf"({_SURE_WORD}|({_KIND_OF_KEY}).?keys?)$", re.IGNORECASE)


def is_secret_name(name: str, *, anywhere: bool = False) -> bool:
    """Whether it ends in a word such as `key` or `token`, so that `API_KEY` is one and `KEY_FILE` is not.

    With `anywhere`, the word may be any part of it. That suits values which no ordinary text would hold.
    """
    pattern = _SECRET_WORD if anywhere else f"({_SECRET_WORD})$"
    return re.search(pattern, name, re.IGNORECASE) is not None


def is_secret_argument(name: str) -> bool:
    """Narrower than `is_secret_name`, since a tool's `key`, `issue_key` or `signature` is ordinary data."""
    return _SECRET_ARGUMENT.search(name) is not None


class Secrets:
    def __init__(self, values: Iterable[str | None] = ()) -> None:
        self._values: list[str] = []
        if values:
            self.add(values)

    def add(self, values: Iterable[str | None], shortest: int = SHORTEST) -> None:
        found = {form for value in values if value and len(value) >= shortest for form in _spellings(value)}
        self._values = sorted({*self._values, *found}, key=len, reverse=True)

    def joined(self, other: "Secrets") -> "Secrets":
        """For masking both sets. It may be this very object, so add nothing to it."""
        if not other._values:
            return self
        both = Secrets()
        both._values = sorted({*self._values, *other._values}, key=len, reverse=True)
        return both

    def discard(self, value: str) -> None:
        spellings = _spellings(value)
        self._values = [held for held in self._values if held not in spellings]

    def redact(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, _MASK)
        return text

    def redact_bytes(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value.encode(), _MASK.encode())
        return data

    def redact_data(self, data: Any) -> Any:
        """Plain JSON data, with the secrets in its strings masked."""
        if not self._values:
            return data
        encoded = msgspec.json.encode(data)
        for value in self._values:
            if msgspec.json.encode(value)[1:-1] in encoded:
                return self._walk(data)
        return data

    def _walk(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {self._walk(name): self._walk(value) for name, value in data.items()}
        if isinstance(data, list):
            return [self._walk(item) for item in data]
        return self.redact(data) if isinstance(data, str) else data


def _spellings(value: str) -> set[str]:
    """A secret as it is, and as it would be echoed inside a JSON string."""
    in_json = json_text(value)[1:-1]
    return {value, in_json, in_json.replace("/", "\\/")}
