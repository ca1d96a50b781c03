"""Server-sent events: reading them as providers really send them, and writing them as clients expect."""

from typing import Any

import msgspec

from gateway.errors import UpstreamError

CONTENT_TYPE = "text/event-stream"
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"


def event(payload: Any) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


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
        block, self.rest = bytes(self.rest) + data[:end], bytearray(data[end:])
        return block

    def flush(self) -> bytes:
        block, self.rest = bytes(self.rest), bytearray()
        return block


class EventReader:
    """Turns blocks of whole lines into the JSON payloads that they carry."""

    def __init__(self) -> None:
        self.done = False
        """Whether `[DONE]` has come."""
        self._unfinished: list[bytes] = []  # a payload that is spread over several lines
        self._after_cr = False

    def feed(self, block: bytes) -> list[Any]:
        if self._after_cr and block.startswith(b"\n"):  # the second half of a CRLF
            block = block[1:]
        self._after_cr = block.endswith(b"\r")
        payloads: list[Any] = []
        for line in block.splitlines():
            if self.done:
                break
            if not line:
                if self._unfinished:
                    payloads += self.flush()
            elif line.startswith(b"data:"):
                self._data(line[5:].strip(), payloads)
            else:
                self._other(line.removeprefix(b"\xef\xbb\xbf"), payloads)
        return payloads

    def flush(self) -> list[Any]:
        """End the event that is being read."""
        data, self._unfinished = b"\n".join(self._unfinished), []
        try:
            return [msgspec.json.decode(data)] if data else []
        except (ValueError, RecursionError):
            raise UpstreamError("sent an event that is not JSON", code="malformed_reply") from None

    def _data(self, data: bytes, payloads: list[Any]) -> None:
        if self._unfinished:
            self._unfinished.append(data)
        elif data.startswith(b"[DONE]"):
            self.done = True
        elif data.startswith((b"{", b"[")):  # anything else is a keep-alive, such as `data: : wait`
            try:
                payloads.append(msgspec.json.decode(data))
            except (ValueError, RecursionError):
                self._unfinished.append(data)

    def _other(self, line: bytes, payloads: list[Any]) -> None:
        """Comments and other fields are ignored. Some providers write an error as bare JSON, with no field name."""
        if not line.startswith((b":", b"event:", b"id:", b"retry:")):
            self._data(line.removeprefix(b"data:").strip(), payloads)
