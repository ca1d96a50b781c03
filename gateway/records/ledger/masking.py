"""Making text and arguments fit to keep: with no secrets, of a bounded size, and storable in any database."""

import hashlib
import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from gateway.common.redaction import Secrets, is_secret_argument

_MASK = "[redacted]"
_LONGEST_NAME = 200
_LONGEST_TEXT = 2000
_LONGEST_SECRET = 4000
_ARGUMENT_CHARS = 8000
_MOST_ITEMS = 100
_DEEPEST = 10
_MOST_LABELS = 4096
_OWN_SECRET = re.compile(r"\btw[ks]_[\w.-]{20,}")
"""Live keys and session tokens. Only their digests are known, so they are found by their shape."""


class _Labels(dict[str | None, str | None]):
    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask

    def __missing__(self, text: str | None) -> str | None:
        label = self._mask(text) if text else None
        if len(self) >= _MOST_LABELS:
            self.clear()
        if len(text or "") <= _LONGEST_NAME:
            self[text] = label
        return label


class Mask:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self.labels = _Labels(self._name)
        """Look a text up to mask it. It is for what comes again and again, such as the name of a model."""
        self.users = _Labels(self._user)
        """The same for people's names. No two come out alike, since rows are exported and erased by them."""

    def text(self, text: str | None, longest: int = _LONGEST_TEXT) -> str | None:
        """A secret is masked before the text is cut, since half of one would not be recognised."""
        if text is None:
            return None
        text = self._clean(text[: longest + _LONGEST_SECRET])
        return text if len(text) <= longest else f"{text[:longest]}…"

    def ending(self, text: str | None, longest: int) -> str | None:
        if text is None:
            return None
        text = self._clean(text[-longest - _LONGEST_SECRET :])
        return text if len(text) <= longest else f"…{text[-longest:]}"

    def data(self, value: Any) -> Any:
        """Long values are cut one by one, so that an amount is still there after a long note."""
        return self._walk(value, _DEEPEST, [_ARGUMENT_CHARS])

    def _name(self, text: str) -> str:
        return self.text(text, _LONGEST_NAME) or ""

    def _user(self, name: str) -> str:
        masked = self._name(name)
        if masked == name:
            return name
        ending = "…" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
        return masked[: _LONGEST_NAME - len(ending)] + ending

    def _clean(self, text: str) -> str:
        text = text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
        return _OWN_SECRET.sub(_MASK, self._secrets.redact(text))

    def _walk(self, value: Any, depth: int, room: list[int]) -> Any:
        """`room` holds the characters that are left. Once there are none, only the top level goes on."""
        room[0] -= 10
        if value is None or isinstance(value, int | float):
            return value
        if not isinstance(value, dict | list | tuple):
            text = self.text(str(value), min(max(room[0], 100), _LONGEST_TEXT)) or ""
            room[0] -= len(text)
            return text
        if depth == 0 or room[0] < 0:
            return "…"
        is_cut = len(value) > _MOST_ITEMS
        if not isinstance(value, dict):
            return [self._walk(each, depth - 1, room) for each in value[:_MOST_ITEMS]] + ["…"] * is_cut
        kept = {}
        for given, each in islice(value.items(), _MOST_ITEMS):
            name = self._name(str(given))
            room[0] -= len(name)
            kept[name] = _MASK if each and is_secret_argument(name) else self._walk(each, depth - 1, room)
        return kept | {"…": "…"} if is_cut else kept
