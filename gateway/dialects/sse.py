"""Server-sent events: reading them as providers really send them, and writing them as clients expect."""

import re
from typing import Any

import msgspec

from gateway.dialects.faults import error_in

CONTENT_TYPE = "text/event-stream"
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"

_decode = msgspec.json.Decoder().decode
_NOT_JSON = {"error": {"message": "an event of its stream is not JSON", "code": "malformed_reply"}}
_FIRST_HALF = re.compile(rb'\\ud[89ab][0-9a-f]{2}(?=")', re.IGNORECASE)
_SECOND_HALF = re.compile(rb'"(?=\\ud[c-f])', re.IGNORECASE)


def event(payload: Any) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def named_event(payload: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), msgspec.json.encode(payload))


class WholeLines:
    """Regroups bytes so that each block ends with a line. Only CR and LF end one, so no character is ever split."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, data: bytes) -> bytes:
        if not self.rest and data.endswith(b"\n"):
            return data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not end:
            self.rest += data
            return b""
        block = bytes(self.rest) + data[:end]
        self.rest = bytearray(data[end:])
        return block

    def flush(self) -> bytes:
        block = bytes(self.rest)
        self.rest.clear()
        return block


class EventReader:
    """Turns blocks of whole lines into the JSON payloads that they carry. A broken event becomes an error."""

    def __init__(self) -> None:
        self.done = False
        """Whether `[DONE]` has come."""
        self._unfinished: list[bytes] = []  # a payload that is spread over several lines
        self._after_cr = False
        self._is_error = False
        self._half = b""

    def feed(self, block: bytes) -> list[Any]:
        if self.done:
            return []
        if self._after_cr and block.startswith(b"\n"):  # the second half of a CRLF
            block = block[1:]
        self._after_cr = block.endswith(b"\r")
        payloads: list[Any] = []
        for line in block.splitlines():
            is_waiting = self._unfinished or self._is_error
            if not line:
                if is_waiting:
                    payloads.append(self._end_event())
            elif line.startswith(b"data: {") and not is_waiting:  # nearly every line
                try:
                    payloads.append(_decode(line[6:]))
                except (ValueError, RecursionError):
                    self._other(line, payloads)
            else:
                self._other(line.removeprefix(b"\xef\xbb\xbf"), payloads)
                if self.done:
                    break
        return payloads

    def flush(self) -> list[Any]:
        """End the stream. An event that was cut off counts for nothing."""
        payload = self._end_event()
        return [] if payload is _NOT_JSON else [payload]

    def _data(self, data: bytes, payloads: list[Any]) -> None:
        if self._unfinished or self._is_error:
            self._unfinished.append(data)
        elif data.startswith(b"[DONE]"):
            self.done = True
        elif data.startswith((b"{", b"[")):  # anything else is a keep-alive, such as `data: : wait`
            try:
                payloads.append(_decode(data))
            except (ValueError, RecursionError):
                self._unfinished.append(data)

    def _other(self, line: bytes, payloads: list[Any]) -> None:
        """An error may come as an event of that name, as a field of that name, or as bare JSON."""
        name, _, value = line.partition(b":")
        if name == b"event":
            self._is_error = value.strip() == b"error"
        elif name == b"error":
            self._is_error = True
            self._data(value.strip(), payloads)
        elif name not in (b"", b"id", b"retry"):
            self._data(line.removeprefix(b"data:").strip(), payloads)

    def _end_event(self) -> Any:
        data = b"\n".join(self._unfinished)
        is_error = self._is_error
        self._unfinished = []
        self._is_error = False
        try:
            payload = _decode(self._with_whole_characters(data))
        except (ValueError, RecursionError):
            payload = data.decode(errors="replace") if is_error else _NOT_JSON
        if is_error and not error_in(payload):
            return {"error": payload or "no reason given"}
        return payload

    def _with_whole_characters(self, data: bytes) -> bytes:
        """Servers that count in UTF-16 can end one chunk with half of an emoji, and begin the next with the rest."""
        if self._half:
            data = _SECOND_HALF.sub(lambda _: b'"' + self._half, data, count=1)
            self._half = b""
        if first := _FIRST_HALF.search(data):
            data = data[: first.start()] + data[first.end() :]
            self._half = first[0]
        return data
