"""A reply on its way to the client, and what is kept of it."""

import copy
import re
import secrets
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from gateway.common.heavy import HEAVY_BYTES, make_way, weight
from gateway.dialects.base import Ending, ReplyWriter
from gateway.dialects.sink import JSON_HEADERS, Sink
from gateway.runs.relayed_copy import RelayedCopy
from gateway.runs.repeats import SentReply
from gateway.store.base import joined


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


async def last_bytes(writer: ReplyWriter, ending: Ending, model: str) -> bytes:
    """As `writer.finish` gives them. Encoding holds the interpreter, even in a thread, and a reply has every result of
    its turn. So the heavy ones are encoded one by one, and then put in the places of their stand-ins."""
    report = ending.report
    assert report
    calls = report.tool_results
    heavy = [index for index, call in enumerate(calls) if weight(call.result.data, HEAVY_BYTES) > HEAVY_BYTES]
    if not heavy:
        return writer.finish(ending, model)
    mark = secrets.token_hex(16)
    light = list(calls)
    for index in heavy:
        stand_in = copy.copy(calls[index].result)
        stand_in.data = f"{mark}:{index}"
        light[index] = replace(calls[index], result=stand_in)
    written = writer.finish(replace(ending, report=replace(report, tool_results=light)), model)
    pieces = re.split(rb'"%b:(\d+)"' % mark.encode(), written)
    for place in range(1, len(pieces), 2):
        await make_way()
        pieces[place] = msgspec.json.encode(calls[int(pieces[place])].result.data)
    return await joined(pieces)
