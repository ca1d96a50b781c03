"""An upstream that has failed rests, so that requests which have somewhere else to go do not wait for it."""

from dataclasses import dataclass
from time import monotonic

from gateway.upstream.providers import MOST_MODELS

_LONGEST = 6  # times the first rest
_EVERY_MODEL = None


@dataclass
class _Rest:
    seconds: float
    until: float


class UpstreamHealth:
    """Providers limit and lose one model at a time, so a rest is a model's, unless the whole upstream is out."""

    def __init__(self, rest_seconds: float) -> None:
        self._first_rest = rest_seconds
        self._rests: dict[str | None, _Rest] = {}

    def is_well(self, model: str) -> bool:
        return model not in self._rests and _EVERY_MODEL not in self._rests

    def admits(self, model: str) -> bool:
        """After a rest, one request may try it. The next rest begins at once, so that the others stay away."""
        if not self._rests:
            return True
        now = monotonic()
        rests = [self._rests[key] for key in (model, _EVERY_MODEL) if key in self._rests]
        if any(now < rest.until for rest in rests):
            return False
        for rest in rests:
            rest.seconds = min(rest.seconds * 2, self._first_rest * _LONGEST)
            rest.until = now + rest.seconds
        return True

    def failed(self, model: str | None) -> None:
        """None stands for every model."""
        if not self._first_rest:
            return
        if len(self._rests) >= MOST_MODELS:
            self._rests.clear()
        rest = self._rests.setdefault(model, _Rest(self._first_rest, 0))
        rest.until = monotonic() + rest.seconds

    def answered(self, model: str) -> None:
        if self._rests:
            self._rests.pop(model, None)
            self._rests.pop(_EVERY_MODEL, None)
