"""A reply on its way to the client, and what is kept of it."""

from collections.abc import Mapping

from gateway.dialects.sink import JSON_HEADERS, Sink
from gateway.runs.relayed_copy import RelayedCopy
from gateway.runs.repeats import SentReply


class Outgoing:
    """The `Sink` that a run writes to."""

    def __init__(self, sink: Sink) -> None:
        self.has_sent = False
        self.copy: RelayedCopy | None = None
        self._sink = sink
        self._status = 200
        self._content_type = JSON_HEADERS["content-type"]
        self._sent: bytearray | None = None
        self._most_kept = 0

    def keep_for_a_repeat(self, most_bytes: int) -> None:
        self._sent = bytearray()
        self._most_kept = most_bytes

    def whole(self, last_bytes: bytes) -> SentReply | None:
        """None where it was not to be kept, or is too long."""
        if self._sent is None:
            return None
        return SentReply(self._status, self._content_type, bytes(self._sent + last_bytes))

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        self._content_type = headers.get("content-type", self._content_type)
        self._sink.begin(status, headers)

    async def write(self, data: bytes) -> None:
        if self.copy:
            data = await self.copy.passing(data)
        if self._sent is not None:
            self._sent += data
            if len(self._sent) > self._most_kept:
                self._sent = None
        self.has_sent = True
        await self._sink.write(data)

    async def end(self, data: bytes, *, complete: bool = True) -> None:
        await self._sink.end(data, complete=complete)
